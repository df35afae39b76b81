"""Which trials train how far. It follows from their results alone, so the timing of the pods cannot change it."""

import dataclasses
from collections.abc import Mapping
from enum import StrEnum

DEFAULT_RUNGS = 4


class Verdict(StrEnum):
    SCORED = "scored"
    DIVERGED = "diverged"
    FAILED = "failed"


@dataclasses.dataclass
class Result:
    """How one trial did in one rung."""

    verdict: str
    step: int | None
    value: float | None = None
    reason: str | None = None
    code: str | None = None
    """The digest of the code that trained it."""
    data: str | None = None
    """The fingerprint of the data."""
    weights_sha256: str | None = None
    failed_in: list[str] = dataclasses.field(default_factory=list)
    """The jobs that have tried it in vain. Each job tries once, since the cause may have been mended."""


Results = Mapping[tuple[int, int], Result]
"""By rung and trial."""


@dataclasses.dataclass(frozen=True)
class Standing:
    rung: int
    """The first that is not complete, or else the last."""
    pending: list[int]
    """The trials that have yet to reach it. If there are none, the sweep is over."""
    order: list[int]
    """All trials, the best first. One that has reached a later rung comes before any that has not."""


def default_rungs(trials: int) -> int:
    """At least two trials train to the end, if there are four or more."""
    return min(DEFAULT_RUNGS, max(2, trials.bit_length() - 1))


def places_in(rung: int, trials: int) -> int:
    return -(-trials >> rung)


def step_of(rung: int, rungs: int, last_step: int, log_every: int) -> int:
    """Each rung is twice as far as the one before. It ends a logged window, as a shorter one would be noisier."""
    step = max(1, last_step >> (rungs - 1 - rung))
    return step if step == last_step or step < log_every else step - step % log_every


def standing_of(results: Results, trials: int, rungs: int, maximize: bool) -> Standing:
    """A trial that fails gives its place to the next best, so a sweep has a winner unless every trial fails."""
    order, out = list(range(trials)), list[int]()
    for rung in range(rungs):
        here = {trial: result for (at, trial), result in results.items() if at == rung and trial < trials}
        further = {trial for at, trial in results if at > rung}
        out = [trial for trial in order if trial in here and here[trial].value is None] + out
        order = [trial for trial in order if trial not in here or here[trial].value is not None]
        pending = [trial for trial in order[: places_in(rung, trials)] if trial not in here and trial not in further]
        scored = {trial: value for trial in order if trial in here and (value := here[trial].value) is not None}
        best_first = sorted(scored, key=lambda trial: (-scored[trial] if maximize else scored[trial], trial))
        order = best_first + [trial for trial in order if trial not in scored]
        if pending:
            break
    return Standing(rung, pending, order + out)
