"""How the drill directs its model through the store, since a researcher may not enter a pod.

The model trains slowly until it is released, so the drill has time to act on a machine of any speed.
"""

import dataclasses
import os
import signal
import socket
import time

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_record

_CUE, _VICTIM = "cue.json", "victim.json"
_READ_SECONDS = 1.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 6.0
"""The longest is well below the 10 s that a worker has to notice that its group has broken."""
_BRISK_STEPS = 200
_SLOWING = 0.05


def pause_before(step: int) -> float:
    """The seconds of sleep before update `step`, counted from 0. They grow, so that few steps last a long time."""
    return min(_SHORTEST_PAUSE + _SLOWING * max(step - _BRISK_STEPS, 0), _LONGEST_PAUSE)


def steps_lasting(seconds: float) -> int:
    """How many steps keep a model that is not released training for at least this long."""
    steps = 0
    while seconds > 0:
        seconds -= pause_before(steps)
        steps += 1
    return steps


@dataclasses.dataclass
class Cue:
    must_kill: bool = False
    is_released: bool = False

    def give(self, store: Store) -> None:
        store.write_json(_CUE, dataclasses.asdict(self))


@dataclasses.dataclass
class Victim:
    """What the worker that kills itself writes first."""

    host: str
    pid: int
    step: int
    """The steps that it has finished."""
    time: float

    @classmethod
    def read(cls, store: Store) -> "Victim | None":
        return read_record(store, _VICTIM, cls)


class Follower:
    """One worker's side. It touches neither the model nor a random generator."""

    def __init__(self, store: Store) -> None:
        self._store, self._cue = store, Cue()
        self._next_read = 0.0
        self._paused_step: int | None = None
        self._is_spared = False

    def before(self, step: int) -> None:
        if self._cue.is_released:
            return
        # A step that is done again after a fault has had its pause, and a second would count as recovery.
        if step != self._paused_step:
            time.sleep(pause_before(step))
            self._paused_step = step
        if time.monotonic() >= self._next_read:
            self._next_read = time.monotonic() + _READ_SECONDS
            try:
                self._obey(step)
            except Genk8sError:
                # The engine trains through an outage of the store, and so must this.
                return

    def _obey(self, step: int) -> None:
        self._cue = read_record(self._store, _CUE, Cue) or self._cue
        if self._cue.must_kill and not self._is_spared:
            # Only one worker's conditional write succeeds, so exactly one dies, and its replacement lives.
            if self._store.create_json(_VICTIM, vars(Victim(socket.gethostname(), os.getpid(), step, time.time()))):
                os.kill(os.getpid(), signal.SIGKILL)
            self._is_spared = True
