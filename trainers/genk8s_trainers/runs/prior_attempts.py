"""What an attempt carries on from those before it."""

import dataclasses

from genk8s_trainers.runs.attempts import AttemptRecord, evaluation_failures_of
from genk8s_trainers.runs.causes import COMPLETE, FAULTS, RESTARTS, Cause
from genk8s_trainers.runs.goodput import goodput_of
from genk8s_trainers.runs.run import Run
from genk8s_trainers.runs.settings import LENGTH_KEYS, changed_code, changes_between, stages

_OF_EVALUATION = ("preview.", "eval.", "sample.", "checkpoint.keep_best", "checkpoint.maximize")


@dataclasses.dataclass
class PriorAttempts:
    held_since: float
    is_recovery: bool
    """Whether the same job made the attempt before."""
    job_has_stepped: bool
    job_has_saved: bool
    highest_step: int
    """Steps up to this one were trained before, so training them again is redone work."""
    evaluated_step: int | None
    """The step at which an earlier attempt ended with the final preview and scores that this one would give."""
    faults: list[str]
    """What this job's attempts have died of since the step that it holds."""
    changes: list[str]
    """How this attempt's settings and code differ from those that last trained."""
    learns_otherwise: bool
    """Whether any of those changes affects what the run learns, other than for how long."""
    restarts: dict[str, int]
    checkpoint_failures: int
    evaluation_failures: dict[str, int]
    device_seconds: dict[str, float]

    def note_ending(self, cause: Cause, fault: str | None) -> None:
        """Add the cause of an attempt after which the job goes on in place, and so does not read the store."""
        if cause in RESTARTS:
            self.restarts[cause] += 1
        if cause in FAULTS:
            self.faults.append(fault or str(cause))


def prior_attempts_of(run: Run, attempt: int) -> PriorAttempts:
    *earlier, own = (record for record in run.attempts() if record.number <= attempt)
    newest, of_job = run.checkpoints.newest(), [record for record in earlier if record.claim.job == own.claim.job]
    faults = [record for record in of_job if record.cause in FAULTS and newest and record.number >= newest.attempt]
    changes, learns_otherwise = [], False
    for trained in stages(earlier, newest)[-1:]:
        settings = changes_between(trained.settings, own.claim.config)
        changes = [f"Changed setting: {change}" for change in settings]
        if files := changed_code(trained.code, own.claim.code):
            changes.append(f"Changed code: {', '.join(files)}")
        learns_otherwise = bool(files) or any(c.affects_training and c.key not in LENGTH_KEYS for c in settings)
    return PriorAttempts(
        held_since=own.claim.held_since,
        is_recovery=bool(earlier) and earlier[-1].claim.job == own.claim.job,
        job_has_stepped=any(record.has_stepped for record in of_job),
        job_has_saved=any(newest and record.number == newest.attempt for record in of_job),
        highest_step=max((record.progress.step or 0 for record in earlier), default=0),
        evaluated_step=_evaluated_step(earlier, own),
        faults=[record.failure.message if record.failure else str(record.cause) for record in faults],
        changes=changes,
        learns_otherwise=learns_otherwise,
        restarts={cause: sum(record.cause == cause for record in earlier) for cause in RESTARTS},
        checkpoint_failures=sum(record.progress.checkpoint_failures for record in earlier),
        evaluation_failures=evaluation_failures_of(earlier),
        device_seconds=goodput_of(earlier)["device_seconds"],
    )


def _evaluated_step(earlier: list[AttemptRecord], own: AttemptRecord) -> int | None:
    for record in reversed(earlier):
        if record.cause in COMPLETE:
            changes = changes_between(record.claim.config, own.claim.config)
            is_same = not any(change.key.startswith(_OF_EVALUATION) for change in changes)
            return record.progress.step if is_same and not record.progress.evaluation_errors else None
    return None
