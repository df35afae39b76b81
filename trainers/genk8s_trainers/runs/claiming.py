"""Beginning an attempt, and the rules that say when a job may not begin another."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Sequence
from typing import Any

from genk8s_trainers import __version__
from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord, Claim
from genk8s_trainers.runs.causes import FAULTS, LOSSES, Cause
from genk8s_trainers.runs.output import PARTS, Version
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.runs.run import Run, is_script
from genk8s_trainers.runs.settings import changed_code
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

STORE_PATIENCE_SECONDS = 1800.0
"""How long a job that cannot reach its store holds on to its nodes."""
MAX_LOSSES = 20
"""Lost nodes have a high limit of their own.

A lost node is rarely the job's fault, but a pod that always runs out of memory looks the same.
"""
MAX_SCRIPT_FAULTS = 50
"""A script may write something new at each start, such as a folder named after the time, and still get nowhere."""
MAX_QUICK_CORRUPTIONS, _QUICK_STEPS = 5, 20
"""A rank that differs again after each update would let the job crawl on for ever, one step an attempt."""


class GaveUpError(Genk8sError):
    """The job must not try again."""


def begin_attempt(
    run: Run,
    family: str,
    config: Config,
    job: str,
    world_size: int,
    held_since: float,
    code: dict[str, str] | None = None,
    kept_step: int | None = None,
) -> Attempt:
    """Claim the next attempt's number, after which no earlier attempt can commit a checkpoint.

    `kept_step` is given for an attempt that goes on from memory, not from a checkpoint.
    """
    if kept_step is None:
        check_resumable(run, family, config)
    run.create(family)
    return _claim(run, family, config, _new_claim(config, job, world_size, held_since, code=code, kept_step=kept_step))


def begin_seeded_run(run: Run, family: str, config: Config, forked_from: dict[str, Any] | None = None) -> Attempt:
    """Begin a run whose first checkpoint comes from elsewhere."""
    if run.lacks_its_seed():
        run.store.delete(["run.json"])
    elif not run.exists():
        run.check_is_vacant()
    if run.exists() or not run.create(family, dataclasses.asdict(config), is_seeded=True):
        raise UserError(f"There is already a run at {run.url}. Choose another --out, or remove it.")
    return _claim(run, family, config, _new_claim(config, uuid.uuid4().hex, 0, time.time(), forked_from=forked_from))


def check_is_idle(run: Run, job: str | None = None) -> None:
    """Raise `LiveRunError` if anything but `job` is training the run."""
    run.leases.check(job, next(reversed(run.attempts()), None))


def check_same_code(own_attempts: Sequence[AttemptRecord], code: dict[str, str] | None) -> None:
    if own_attempts and (files := changed_code(own_attempts[0].claim.code, code)):
        raise UserError(
            f"This node has other code than its job began with, in {', '.join(files)}. "
            "Put that code back, or resume the run as a new job."
        )


def _new_claim(config: Config, job: str, world_size: int, held_since: float, **more: Any) -> Claim:
    settings = dataclasses.asdict(config)
    return Claim(job, world_size, time.time(), held_since, settings, __version__, uuid.uuid4().hex, **more)


def _claim(run: Run, family: str, config: Config, claim: Claim) -> Attempt:
    while True:
        earlier = run.attempts()
        _check_may_go_on(run, family, earlier, claim, config.recovery.max_failures)
        # Checkpoints are ranked by attempt, so no number may come again after attempts/ has been removed.
        stored = [entry.attempt for catalog in (run.checkpoints, run.snapshots) for entry in catalog.folders()]
        if is_script(family):
            stored.append((run.output.newest() or Version()).attempt)
        number = max([*run.attempt_numbers(), *(record.number for record in earlier), *stored], default=0) + 1
        for last in earlier[-1:]:
            claim.held_since = max(claim.held_since, last.claim.held_since + sum(last.progress.seconds.values()))
        claim.started = time.time()
        claim.held_since = min(claim.held_since, claim.started)
        attempt = Attempt(run.store, number)
        if attempt.claim(claim):
            break
    if number > 1:
        run.checkpoints.fence(number)
        try:
            run.store.abort_uploads("checkpoints/", keep=f"-{number:06d}/")
            if is_script(family):
                run.store.abort_uploads(PARTS)
            if config.checkpoint.snapshot_every:
                run.store.abort_uploads("snapshots/", keep=f"-{number:06d}/")
            if not earlier or earlier[-1].claim.job != claim.job:
                run.leases.clear_others(claim.job)
        except StoreError as error:
            log.warning("Half-finished uploads of earlier attempts may be left: %s", error)
    return attempt


def _last_carried_on(own: list[AttemptRecord], claim: Claim) -> int:
    """The latest attempt from whose memory the next one went on, at a step that none had begun from."""
    highest, found = 0, 0
    for record, following in zip(own, [*(record.claim for record in own[1:]), claim], strict=True):
        highest = max(highest, record.claim.kept_step or record.progress.start_step or 0)
        found = record.number if (following.kept_step or 0) > highest else found
    return found


def _was_soon_corrupt(record: AttemptRecord) -> bool:
    steps = (record.progress.step or 0) - (record.progress.start_step or 0)
    return record.cause == Cause.CORRUPT and steps < _QUICK_STEPS


def _check_may_go_on(run: Run, family: str, earlier: list[AttemptRecord], claim: Claim, max_failures: int) -> None:
    own = [record for record in earlier if record.claim.job == claim.job]
    if earlier and earlier[-1].claim.job != claim.job:
        # Going on from memory would also drop what the other job has trained.
        if own and (earlier[-1].cause is None or own[-1].cause == Cause.SUPERSEDED or claim.kept_step is not None):
            raise GaveUpError(f"Another job has taken over {run.url}, so this one stops. Give each job its own --out.")
        run.leases.check(claim.job, earlier[-1], before=earlier[-1].last_seen)
    if not own:
        return
    check_same_code(own, claim.code)
    if own[-1].cause == Cause.DIVERGED and own[-1].failure:
        raise GaveUpError(own[-1].failure.message)
    if is_script(family):
        last_progress, progress = (run.output.newest() or Version()).advanced_in, "storing new output"
        if len(faults := [record for record in own if record.cause in FAULTS]) >= MAX_SCRIPT_FAULTS:
            last = faults[-1].failure.message if faults[-1].failure else "none was recorded"
            raise GaveUpError(f"The script failed {len(faults)} times in one job. Last error: {last}")
    else:
        last_progress = next((entry.attempt for entry in run.checkpoints.entries() if entry.is_good), 0)
        last_progress, progress = max(last_progress, _last_carried_on(own, claim)), "keeping a new step"
    fruitless = [record for record in own if record.number > last_progress]
    faults = [record for record in fruitless if record.cause in FAULTS]
    if len(faults) >= max_failures:
        first = next((record.failure.message for record in faults if record.failure), "none was recorded")
        raise GaveUpError(
            f"The run failed {len(faults)} times without {progress} (recovery.max_failures). First error: {first}"
        )
    latest = own[-MAX_QUICK_CORRUPTIONS:]
    if sum(map(_was_soon_corrupt, latest)) == MAX_QUICK_CORRUPTIONS and latest[-1].failure:
        raise GaveUpError(
            f"The ranks came apart {len(latest)} times in a row. Last error: {latest[-1].failure.message}"
        )
    if sum(record.cause in (*LOSSES, None) for record in fruitless) >= MAX_LOSSES:
        raise GaveUpError(
            f"The run lost a node {MAX_LOSSES} times without {progress}. "
            "Check the pods' memory limit and the network between them."
        )
