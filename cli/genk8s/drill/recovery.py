"""What a disturbance has cost, read from the run's own records."""

import dataclasses
import itertools
from collections.abc import Sequence

from genk8s_trainers.drill.cues import Victim, pause_before
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, AttemptRecord


@dataclasses.dataclass(frozen=True)
class Recovery:
    cause: str | None
    """Why the attempt that was disturbed ended."""
    step: int
    """The last step that it finished."""
    lost_steps: int
    stalled_seconds: float
    """For how long no step was trained, without the model's own pauses."""
    back_at: float
    """The time of the first step at the wanted size."""


def measure(run: Run, attempts: Sequence[AttemptRecord], victim: Victim | None = None) -> Recovery:
    """`attempts` lead from the one that was disturbed to the one that trains at the wanted size."""
    times = [{row["step"]: row["time"] for row in Attempt(run.store, each.number).history()} for each in attempts]
    if victim:
        # If no other worker lived, the last rows died with it.
        times[0].setdefault(victim.step, victim.time)
    step = reached = max([attempts[0].progress.step or 0, *times[0]])
    lost = 0
    for attempt in (attempt for attempt in attempts[1:] if attempt.progress.start_step is not None):
        lost += max(reached - (attempt.progress.start_step or 0), 0)
        reached = attempt.progress.step or 0
    stalls = (
        after[min(after)] - before[max(before)] - pause_before(min(after) - 1)
        for before, after in itertools.pairwise(filter(None, times))
    )
    return Recovery(attempts[0].cause, step, lost, sum(max(stall, 0.0) for stall in stalls), min(times[-1].values()))
