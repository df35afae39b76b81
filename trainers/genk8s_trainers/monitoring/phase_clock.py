"""What a worker is doing, for how long, and to which part of the goodput that time belongs."""

import collections
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from enum import StrEnum


class Phase(StrEnum):
    STARTUP = "startup"
    WAITING = "waiting"
    """For the other ranks to come to a new group, some of which may have to start up first."""
    JOINING = "joining"
    """Giving up the old group, connecting the new one, and passing the state on."""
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
        self.on_shown_startup: Callable[[], None] = lambda: None
        """Called when `shown_phase` becomes start-up or stops being it, before any more work is done."""
        self._lock = threading.Lock()
        self._entered = self._progressed = time.monotonic()
        self._phases: dict[str, float] = collections.defaultdict(float)
        self._parts: dict[str, float] = collections.defaultdict(float)
        self._overhead = "startup"
        self._open_step = 0.0
        self._is_compiling = False

    def count_from(self, held_since: float, is_recovery: bool) -> None:
        """Count all time since the devices were first held, on the wall clock, as start-up or as recovery."""
        with self._lock:
            self._overhead = "recovery" if is_recovery else "startup"
            self._entered = time.monotonic() - max(0.0, time.time() - held_since)

    @property
    def shown_phase(self) -> Phase:
        """The phase by which a hang is judged."""
        return Phase.STARTUP if self._is_compiling and self.phase in STEP_PHASES else self.phase

    def enter(self, phase: Phase) -> None:
        with self._lock:
            was_starting = self.shown_phase == Phase.STARTUP
            if self.phase != Phase.LEAVING:
                self._settle()
                self.phase, self._progressed = phase, self._entered
        if was_starting != (self.shown_phase == Phase.STARTUP):
            self.on_shown_startup()

    def expect_compiling(self) -> None:
        """The next step may compile the model for a new size of batch, which takes as long as a start-up."""
        self._is_compiling = True

    def expect_delay(self) -> None:
        """The same for work that begins at once, and may keep the heartbeat's thread from running."""
        self.expect_compiling()
        self.on_shown_startup()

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
            was_compiling, self._is_compiling, self._progressed = self._is_compiling, False, self._entered
        if was_compiling:
            self.on_shown_startup()

    def leave(self, is_orderly: bool) -> None:
        """An attempt's last phase. If the attempt broke off, the step under way was wasted."""
        with self._lock:
            self._settle()
            self._overhead, self._is_compiling = "recovery", False
            self._parts["useful" if is_orderly else "recovery"] += self._open_step
            self._open_step = 0.0
            self.phase, self._progressed = Phase.LEAVING, self._entered

    def rejoin(self) -> None:
        """Begin another attempt, after `leave`."""
        with self._lock:
            if self.phase == Phase.LEAVING:
                self._settle()
                self.phase, self._progressed = Phase.WAITING, self._entered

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
