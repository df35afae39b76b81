"""A worker: one rank's loop, and its ways of ending."""

import contextlib
import logging
import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import NoReturn

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import World, is_peer_failure, pick_device
from genk8s_trainers.engine.loop import Loop
from genk8s_trainers.engine.preflight import preflight
from genk8s_trainers.engine.saver import CannotSaveError
from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Ending, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_attempt, check_is_idle
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.process import stop_signals
from genk8s_trainers.utils.tracebacks import located, own_frames_first

log = logging.getLogger(__name__)

_LONGEST_QUOTE = 200
_EVALUATION_PATIENCE_SECONDS = 2.0
"""How long a request to stop waits for a preview or an evaluation before breaking it off."""


def train_alone(family: Family, config: Config, out: str) -> Loop:
    """Train in this process, with no launcher and no signal handling. Errors are raised."""
    configure_torch(config.train)
    run = Run(out, config.checkpoint.retry_seconds)
    job, code = uuid.uuid4().hex, family.pin_code().digests
    check_is_idle(run)
    check_resumable(run, family.name, config)
    preflight(family, config, run, code)
    with run.leases.held(job):
        attempt = begin_attempt(run, family.name, config, job, 1, time.time(), code)
        ending, loop = Ending(Cause.ERROR), None
        try:
            loop = Loop(family, config, run, attempt, World.alone(pick_device(config.train.device)), Clock())
            ending = loop.train(threading.Event())
        finally:
            if loop:
                loop.leave(is_orderly=ending.cause != Cause.ERROR)
            attempt.end(ending.cause or Cause.ERROR, ending.failure)
    if ending.failure:
        raise Genk8sError(ending.failure.message)
    return loop


class Worker:
    """One rank, which owns its process.

    The main thread trains. It may be stuck in a collective or in the family's code when the attempt must end, so a
    second thread watches for that, saves what it can, and ends the process.
    """

    def __init__(
        self, family: Family, config: Config, run: Run, report: Callable[[Ending], None], exit_code: Callable[[], int]
    ) -> None:
        self.clock = Clock()
        self.stop, self.abandon = threading.Event(), threading.Event()
        self.is_on_leaving_node = False
        self._family, self._config, self._run = family, config, run
        self._report, self._exit_code = report, exit_code
        self._rank: int | None = None
        self._loop: Loop | None = None
        self._leaving = threading.Lock()
        self._has_left = False

    def status(self) -> WorkerStatus | None:
        return self._loop.recorder.status() if self._loop else None

    def work(self, rank: int, join: Callable[[], tuple[World, Attempt]]) -> NoReturn:
        self._rank = rank
        for number in stop_signals(signal.SIGINT):
            signal.signal(number, lambda *_: self.stop.set())
        threading.Thread(target=self._watch, name="watch", daemon=True).start()
        try:
            world, attempt = join()
            self._loop = Loop(self._family, self._config, self._run, attempt, world, self.clock)
            ending = self._loop.train(self.stop)
        except (Exception, SystemExit) as error:
            self._leave(self._explain(error), is_orderly=False)
        else:
            self._leave(ending, is_orderly=True)
            # Under torchrun, one rank's exit may end the whole job. So all wait until rank 0 has finished the run's
            # record.
            with contextlib.suppress(RuntimeError):
                world.barrier()
        self._exit()

    def _watch(self) -> NoReturn:
        waited = 0.0
        while not self.abandon.wait(pause := 0.1):
            waited = waited + pause if self.stop.is_set() and self.clock.phase == Phase.EVALUATION else 0.0
            # Whichever rank stops first writes the whole checkpoint. A pre-empted node waits longer, so that a node
            # with no deadline does it.
            patience = _EVALUATION_PATIENCE_SECONDS * (2 if self.is_on_leaving_node else 1)
            # During start-up or a long evaluation, the main thread does not see the request to stop. It is held in that
            # phase, because otherwise its peers could finish a step with it that nobody saves.
            if self.stop.is_set() and self.clock.hold_in(Phase.EVALUATION if waited > patience else Phase.STARTUP):
                self._leave(Ending(Cause.PREEMPTED), is_orderly=False)
                break
        else:
            self._leave(Ending(None), is_orderly=False)
        self._exit()

    def _leave(self, ending: Ending, is_orderly: bool) -> None:
        with self._leaving:
            if self._has_left:
                return
            self._has_left = True
            try:
                self._report(ending)
                if self._loop:
                    # A node that is about to go cannot wait for a store that is down.
                    self._loop.leave(is_orderly, may_wait=not (self.is_on_leaving_node or ending.is_fatal))
            except Exception:
                log.exception("The attempt could not be wound up.")

    def _explain(self, error: BaseException) -> Ending:
        if isinstance(error, SupersededError):
            return Ending(Cause.SUPERSEDED)
        step = self._loop.training.state.step if self._loop else None
        if isinstance(error, Genk8sError):
            # Neither a refusal by the store nor a missing GPU is the user's mistake here. Both worked when this attempt
            # began, and may work in the next.
            is_mistake = isinstance(error, UserError) and not isinstance(error, StoreError | MissingGpuError)
            is_fatal = is_mistake or isinstance(error, CannotSaveError)
            return Ending(Cause.ERROR, Failure(str(error), self._rank, step), is_mistake, is_fatal)
        trace = own_frames_first(error)
        failure = Failure(located(error), self._rank, step, trace)
        if is_peer_failure(error):
            log.warning("Lost the other ranks: %s", str(error).partition("\n")[0][:_LONGEST_QUOTE])
            return Ending(None, failure)
        print(trace, end="", file=sys.stderr)
        return Ending(Cause.ERROR, failure)

    def _exit(self) -> NoReturn:
        sys.stdout.flush()
        sys.stderr.flush()
        # An ordinary exit would wait for threads that are stuck in a collective or an upload.
        os._exit(self._exit_code())
