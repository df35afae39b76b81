"""Recording a few steps with torch's profiler, when `genk8s profile` asks for it.

A thread of rank 0 looks for a request in the store. The ranks learn of it through one of the step's flags, which stays
raised until the trace is stored. So all of them know that these steps are slow for a reason.
"""

import contextlib
import functools
import gzip
import io
import logging
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import IO

import torch
from torch.autograd.profiler import profile, record_function

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.errors import describe_error
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.runs import profiles
from genk8s_trainers.runs.profiles import DONE, FAILED, RECORDING, STEP_LABEL, Profile, Profiles, Request, trace_key
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import Store
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.threads import in_thread

log = logging.getLogger(__name__)

MOST_SECONDS = 10.0
"""No further step is recorded after this, since a trace grows by tens of megabytes a second."""
_STRING = re.compile(r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"')
_CHARACTERS_AT_ONCE = 2**18
_ENDED = "The run stopped or changed its group before the steps were recorded. Ask again."

_left_running: list["_Recording"] = []
"""Stopping a profiler waits for the device, which may be stuck until a broken group is aborted."""


class _Recording:
    """Torch's profiler belongs to the thread that started it."""

    def __init__(self, request: Request, step: int, device: torch.device, clock: Clock) -> None:
        if torch.autograd._profiler_enabled():
            raise RuntimeError("the task's own code is using torch's profiler")
        self.request, self.first_step, self._slices = request, step + 1, contextlib.ExitStack()
        self.profiler = profile(use_device="cuda" if device.type == "cuda" else None, use_kineto=True)
        self.profiler.__enter__()
        self.seconds_before, self.begun = clock.phase_seconds(), time.monotonic()

    def label(self, step: int) -> None:
        self._slices.close()
        self._slices.enter_context(record_function(f"{STEP_LABEL}{step}"))

    def stop(self) -> None:
        self._slices.close()
        self.profiler.__exit__(None, None, None)


class Profiler:
    """One rank's, for one attempt. Whatever goes wrong in it becomes the request's answer, and training goes on."""

    def __init__(self, store: Store, config: Config, world: World, clock: Clock) -> None:
        self._store, self._profiles, self._world, self._clock = store, Profiles(store), world, clock
        self._pauses = config.preview.every_steps, config.eval.every_steps
        self._taken: Request | None = None
        self._recording: _Recording | None = None
        self._is_storing, self._closed = False, threading.Event()

    @property
    def is_busy(self) -> bool:
        return self._is_storing or self._taken is not None or self._recording is not None

    def open(self) -> None:
        _stop_those_left_running()
        if self._world.rank == 0:
            in_thread(self._look_for_requests)

    def after_step(self, step: int, last_step: int) -> None:
        """All ranks call it after a step in which any of them was busy."""
        self._clock.expect_delay()
        # Sampling would swell the trace, so a recording begins after it, unless every step is followed by some.
        must_pause, next_too = (any(is_due(each, every) for every in self._pauses) for each in (step, step + 1))
        may_begin = step < last_step and (next_too or not must_pause)
        with self._clock.during(Phase.COMMUNICATION):
            offer = self._world.from_rank_0(lambda: vars(self._taken) if may_begin and self._taken else None)
        if recording := self._recording:
            has_enough = step - recording.first_step + 1 >= recording.request.steps or step == last_step
            with self._answering_for(recording.request):
                if must_pause or has_enough or time.monotonic() - recording.begun > MOST_SECONDS:
                    self._finish(recording, step)
                else:
                    recording.label(step + 1)
        if offer:
            self._taken, request = None, Request(**offer)
            if request.rank == self._world.rank:
                self._begin(request, step)

    def close(self, is_orderly: bool) -> None:
        """Any thread may call it. Only the training thread leaves an attempt in order."""
        self._closed.set()
        recording, self._recording = self._recording, None
        _left_running.extend(filter(None, [recording]))
        for request in filter(None, [self._taken, recording.request if recording else None]):
            self._refuse(request, _ENDED)
        if is_orderly:
            _stop_those_left_running()

    def _look_for_requests(self) -> None:
        while not self._closed.wait(profiles.POLL_SECONDS):
            # The recorder reports a store that is down.
            with contextlib.suppress(Exception):
                if not self.is_busy and (request := self._profiles.waiting()):
                    # It goes first, so that a request which kills its worker is not taken up by the next.
                    self._profiles.clear_request()
                    self._take(request)

    def _take(self, request: Request) -> None:
        if not 0 <= request.rank < (size := self._world.size):
            self._refuse(request, f"The run has {counted(size, 'rank')}, counted from 0. Lower --rank.")
            return
        self._profiles.answer(request.id, Profile(RECORDING))
        self._taken = request
        if self._closed.is_set():
            self._refuse(request, _ENDED)

    def _begin(self, request: Request, step: int) -> None:
        if self.is_busy:
            self._refuse(request, f"Rank {request.rank} is busy with another profile. Ask again.")
            return
        with self._answering_for(request):
            log.info("Rank %d records %s for a profile.", request.rank, counted(request.steps, "step"))
            self._recording = _Recording(request, step, self._world.device, self._clock)
            self._recording.label(step + 1)

    def _finish(self, recording: _Recording, step: int) -> None:
        world, totals = self._world, self._clock.phase_seconds()
        seconds = {str(phase): totals[phase] - recording.seconds_before[phase] for phase in totals}
        seconds["checkpoint"] = max(0.0, time.monotonic() - recording.begun - sum(seconds.values()))
        steps = recording.first_step, step - recording.first_step + 1
        answer = Profile(DONE, None, world.rank, world.size, world.device.type, *steps, seconds)
        self._recording = None
        recording.stop()
        # Writing holds Python's lock, so it would gain nothing from a thread.
        with tempfile.TemporaryDirectory(prefix="genk8s-profile-") as folder:
            recording.profiler.export_chrome_trace(path := f"{folder}/trace.json")
            trace = open(path, encoding="utf-8", errors="replace")  # noqa: PTH123, SIM115
        self._is_storing = True
        in_thread(lambda: self._store_trace(recording.request, trace, answer))

    def _store_trace(self, request: Request, trace: IO[str], answer: Profile) -> None:
        try:
            with trace:
                self._store.write(trace_key(request.id), masked_and_compressed(trace))
            self._profiles.answer(request.id, answer)
        except Exception as error:
            self._refuse(request, f"The trace could not be stored: {describe_error(error)}")
        finally:
            self._is_storing = False

    @contextlib.contextmanager
    def _answering_for(self, request: Request) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _left_running.extend(filter(None, [self._recording]))
            self._recording = None
            _stop_those_left_running()
            self._refuse(request, f"Torch's profiler failed, and training goes on: {describe_error(error)}")

    def _refuse(self, request: Request, reason: str) -> None:
        log.warning("No profile was stored. %s", reason)
        in_thread(lambda: self._profiles.answer(request.id, Profile(FAILED, reason)))


def masked_and_compressed(trace: IO[str]) -> bytes:
    """A slice's name may be any text of the user's. Names repeat, so each is searched for secrets only once."""
    content, masked = io.BytesIO(), functools.cache(lambda string: f'"{mask(string[1:-1])}"')
    with gzip.open(content, "wt", compresslevel=4, encoding="utf-8") as file:
        while text := "".join(trace.readlines(_CHARACTERS_AT_ONCE)):
            has_secret = any(masked(string) != string for string in set(_STRING.findall(text)))
            file.write(_STRING.sub(lambda found: masked(found[0]), text) if has_secret else text)
    return content.getvalue()


def _stop_those_left_running() -> None:
    while _left_running:
        with contextlib.suppress(Exception):
            _left_running.pop().stop()
