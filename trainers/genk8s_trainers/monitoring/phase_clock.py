"""What a worker is doing, for how long, and to which part of the goodput that time belongs."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from enum import StrEnum


class Phase(StrEnum):
    STARTUP = "startup"
    DATA = "data"
    COMPUTE = "compute"
    COMMUNICATION = "communication"
    CHECKPOINT = "checkpoint"
    EVALUATION = "evaluation"
    LEAVING = "leaving"


STEP_PHASES = (Phase.DATA, Phase.COMPUTE, Phase.COMMUNICATION)
_PARTS = {
    Phase.DATA: "data_wait",
    Phase.CHECKPOINT: "checkpoint_stall",
    Phase.EVALUATION: "evaluation",
}


class Clock:
    """Host time only, so reading it never waits for the device. Any thread may read it."""

    def __init__(self) -> None:
        self.phase = Phase.STARTUP
        self.on_started: Callable[[], None] = lambda: None
        """Called once start-up is over, before the next phase does any work."""
        self._lock = threading.Lock()
        self._entered = self._progressed = time.monotonic()
        self._phases: dict[str, float] = collections.defaultdict(float)
        self._parts: dict[str, float] = collections.defaultdict(float)
        self._overhead = "startup"
        self._open_step = 0.0
        self._is_held = False

    def count_from(self, held_since: float, is_recovery: bool) -> None:
        """Count all time since the devices were first held, on the wall clock, as start-up or as recovery."""
        with self._lock:
            self._overhead = "recovery" if is_recovery else "startup"
            self._entered = time.monotonic() - max(0.0, time.time() - held_since)

    def enter(self, phase: Phase) -> None:
        with self._lock:
            is_held, was_starting = self._is_held, self.phase == Phase.STARTUP
            if self.phase != Phase.LEAVING and not is_held:
                self._settle()
                self.phase, self._progressed = phase, self._entered
        if is_held:
            threading.Event().wait()
        if was_starting:
            self.on_started()

    def hold_in(self, phase: Phase) -> bool:
        """If the worker is in this phase, block its main thread from leaving it, and return True.

        The caller then saves and ends the process.
        """
        with self._lock:
            self._is_held = self._is_held or self.phase == phase
            return self._is_held

    @contextlib.contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        before = self.phase
        self.enter(phase)
        yield
        self.enter(before)

    def touch(self) -> None:
        """Note that a long phase is making progress, so that it is not taken for a hang."""
        self._progressed = time.monotonic()

    def finish_step(self, is_redone: bool) -> None:
        with self._lock:
            self._settle()
            self._parts["redone" if is_redone else "useful"] += self._open_step
            self._open_step = 0.0

    def leave(self, is_orderly: bool) -> None:
        """The last phase. If the attempt broke off, the step under way was wasted."""
        with self._lock:
            self._settle()
            self._overhead = "checkpoint_stall" if is_orderly else "recovery"
            self._parts["useful" if is_orderly else "recovery"] += self._open_step
            self._open_step = 0.0
            self.phase, self._progressed = Phase.LEAVING, self._entered

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._progressed

    def phase_seconds(self) -> dict[str, float]:
        with self._lock:
            self._settle()
            return {phase: self._phases[phase] for phase in STEP_PHASES}

    def part_seconds(self) -> dict[str, float]:
        """The time so far by part of the goodput, without the step under way, whose worth is not known yet."""
        with self._lock:
            self._settle()
            return dict(self._parts)

    def _settle(self) -> None:
        now = time.monotonic()
        spent, self._entered = now - self._entered, now
        self._phases[self.phase] += spent
        if self.phase in (Phase.COMPUTE, Phase.COMMUNICATION):
            self._open_step += spent
        else:
            self._parts[_PARTS.get(self.phase, self._overhead)] += spent
