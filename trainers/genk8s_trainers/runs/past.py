"""What an attempt carries on from those before it."""

import dataclasses

from genk8s_trainers.runs.causes import RESTARTS
from genk8s_trainers.runs.goodput import goodput_of
from genk8s_trainers.runs.run import Run


@dataclasses.dataclass
class Past:
    held_since: float
    is_recovery: bool
    """Whether the same job made the attempt before."""
    highest_step: int
    """Steps up to this one were trained before, so training them again is redone work."""
    restarts: dict[str, int]
    checkpoint_failures: int
    device_seconds: dict[str, float]


def past_of(run: Run, attempt: int) -> Past:
    *earlier, own = (record for record in run.attempts() if record.number <= attempt)
    return Past(
        held_since=own.claim.held_since,
        is_recovery=bool(earlier) and earlier[-1].claim.job == own.claim.job,
        highest_step=max((record.progress.step or 0 for record in earlier), default=0),
        restarts={cause: sum(record.cause == cause for record in earlier) for cause in RESTARTS},
        checkpoint_failures=sum(record.progress.checkpoint_failures for record in earlier),
        device_seconds=goodput_of(earlier)["device_seconds"],
    )
