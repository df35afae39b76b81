"""How a job's saves have gone, and from that, when the next is due and when trying is hopeless."""

import dataclasses
import logging
import math
import time as clock
from collections.abc import Callable, Iterator
from typing import Any

from genk8s_trainers.config.schema import CheckpointConfig
from genk8s_trainers.errors import describe_error
from genk8s_trainers.runs.attempts import SupersededError
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import StoreAccessError

log = logging.getLogger(__name__)

FIRST_SAVE_SECONDS = 60.0
"""A job that has stored nothing yet saves this soon, to find out whether it can."""
SHORTEST_INTERVAL_SECONDS, LARGEST_COST = 60.0, 0.01
_FEWEST_FAILURES = 3
_LONGEST_UNSAVED_SECONDS = 4 * 3600.0
_LONGEST_PAUSE_SECONDS = 15.0


@dataclasses.dataclass
class Contest:
    """How the search of `checkpoint.keep_best` stands."""

    series: int = 1
    value: float | None = None
    """The best score whose checkpoint is stored."""
    judged_step: int | None = None


@dataclasses.dataclass
class SaveStats:
    """It passes from one attempt to the next and to new ranks, so its times are those of the wall clock."""

    step: int | None = None
    time: float | None = None
    size_bytes: int | None = None
    stall_seconds: float | None = None
    duration_seconds: float | None = None
    failures: int = 0
    error: str | None = None
    is_waiting: bool = False
    """Whether training has ended or paused, and its last step is kept in memory until the store takes it."""
    job_has_saved: bool = False
    begun: float = dataclasses.field(default_factory=clock.time)
    """When the latest save began."""
    copy_seconds: float = 0.0
    """How long its copy kept the device from training."""
    unfinished: list[str] = dataclasses.field(default_factory=list)
    """The kinds of save that are under way. If their group breaks, the next one makes up for them."""
    failures_in_a_row: int = 0
    failing_since: float = 0.0
    failing_seconds: float = 0.0
    is_refused: bool = False
    contest: Contest = dataclasses.field(default_factory=Contest)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "SaveStats":
        return dataclasses.replace(cls(**fields), contest=Contest(**fields["contest"]))

    def interval(self, settings: CheckpointConfig, is_busy: bool) -> float:
        """The seconds from one timed save to the next."""
        seconds = settings.every_seconds
        if seconds is None:
            seconds = max(SHORTEST_INTERVAL_SECONDS, self.copy_seconds / LARGEST_COST)
        return min(seconds or math.inf, math.inf if self.job_has_saved or is_busy else FIRST_SAVE_SECONDS)

    def is_hopeless(self, settings: CheckpointConfig) -> bool:
        """A store that has taken a checkpoint from this job is trusted for much longer than one that never has."""
        if self.job_has_saved:
            return self._has_failed_for(_LONGEST_UNSAVED_SECONDS)
        return self.is_refused or self._has_failed_for(min(60 * settings.retry_seconds, STORE_PATIENCE_SECONDS))

    def tries(self, settings: CheckpointConfig, pause: Callable[[float], object]) -> Iterator[bool]:
        """Yield for each try to save: the first at once, and more after growing pauses until saving is hopeless."""
        yield True
        seconds, deadline = 0.25, clock.monotonic() + STORE_PATIENCE_SECONDS
        while not self.is_hopeless(settings) and clock.monotonic() < deadline:
            self.is_waiting = True
            pause(seconds := min(2 * seconds, _LONGEST_PAUSE_SECONDS))
            yield True

    def note_success(self, step: int, size_bytes: int) -> None:
        self.step, self.time, self.size_bytes, self.error = step, clock.time(), size_bytes, None
        self.job_has_saved, self.failures_in_a_row, self.is_refused, self.is_waiting = True, 0, False, False

    def note_failure(self, step: int, failure: dict[str, Any]) -> None:
        self.failing_since = self.failing_since if self.failures_in_a_row else clock.time()
        self.failing_seconds = clock.time() - self.failing_since
        self.failures, self.failures_in_a_row = self.failures + 1, self.failures_in_a_row + 1
        self.error, self.is_refused = failure["error"], failure["is_refused"]
        newest = "There is none yet" if self.step is None else f"The newest is of step {self.step}"
        log.error("CHECKPOINT OF STEP %d FAILED. %s %s.", step, self.error, newest)

    def note_failed_snapshot(self, step: int, error: str) -> None:
        self.failures += 1
        log.error("SNAPSHOT OF STEP %d FAILED. %s", step, error)

    def _has_failed_for(self, seconds: float) -> bool:
        return self.failures_in_a_row >= _FEWEST_FAILURES and self.failing_seconds >= seconds


def failure_of(error: Exception) -> dict[str, Any]:
    """An error in the form in which it crosses to the other ranks."""
    return {
        "error": mask(describe_error(error)),
        "is_superseded": isinstance(error, SupersededError),
        "is_refused": isinstance(error, StoreAccessError),
    }
