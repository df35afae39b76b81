"""A worker: one rank, which goes from attempt to attempt and keeps its trainer."""

import contextlib
import logging
import signal
import sys
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import DEVICE_SECONDS, GroupBrokenError, World, pick_device
from genk8s_trainers.engine.handover import Handover
from genk8s_trainers.engine.loop import Loop
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.preflight import preflight
from genk8s_trainers.engine.rescue import rescue
from genk8s_trainers.engine.saver import CannotSaveError
from genk8s_trainers.engine.trainer import Job, Trainer, start_from_store, start_on_standby
from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.monitoring.status import Standing, WorkerStatus
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Ending, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_attempt, check_is_idle
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.process import end_forks_with_this_process, stop_signals
from genk8s_trainers.utils.tracebacks import located, own_frames_first

log = logging.getLogger(__name__)

_LONGEST_QUOTE = 200
_WATCH_SECONDS = 0.1
_STOP_PATIENCE = {Phase.STARTUP: 0, Phase.WAITING: 0, Phase.JOINING: 0, Phase.EVALUATION: 2, Phase.COMMUNICATION: 10}
"""How many seconds a stop that must hurry waits in a phase, before it breaks the group."""
_ANSWER_SECONDS, _SHORT_ANSWER_SECONDS = 10.0, 2.0
"""How long the main thread has to notice a broken group: in a step, and in a start-up or an evaluation."""
_UPDATE_SECONDS = 10.0
"""How long a state that is to be frozen may take to finish an update."""


def train_alone(family: Family, config: Config, out: str) -> Loop:
    """Train in this process, with no launcher and no signal handling. Errors are raised."""
    configure_torch(config.train)
    run = Run(out, config.checkpoint.retry_seconds)
    job, code = Job(uuid.uuid4().hex, family, config, run, (1,)), family.pin_code().digests
    check_is_idle(run)
    check_resumable(run, family.name, config)
    preflight(family, config, run, code)
    with run.leases.held(job.id):
        attempt = begin_attempt(run, family.name, config, job.id, 1, time.time(), code)
        ending, loop = Ending(Cause.ERROR), None
        try:
            loop = open_loop(job, attempt.number, World.alone(pick_device(config.train.device)))
            ending = loop.train()
        finally:
            if loop:
                loop.leave(is_orderly=ending.cause != Cause.ERROR)
                if ending.cause == Cause.ERROR and loop.trainer.state.freeze(_UPDATE_SECONDS):
                    (now := threading.Event()).set()
                    rescue(loop.trainer.writer, loop.trainer.state, loop.trainer.notes.saves, 0, threading.Event(), now)
                loop.recorder.finish()
            attempt.end(ending.cause or Cause.ERROR, ending.failure)
    if ending.failure:
        raise Genk8sError(ending.failure.message)
    return loop


def open_loop(job: Job, attempt: int, world: World) -> Loop:
    """The loop of a claimed attempt that no other follows in this process."""
    clock = Clock()
    return Loop(start_from_store(job, attempt, world, clock), world, clock, Orders.for_attempt(attempt))


class Worker:
    """It owns its process, and reports once for each attempt, when it no longer waits for any other rank.

    The main thread trains. It may be stuck in the family's code when the attempt must end. A second thread then freezes
    the state and reports in its place, and the worker cannot go on.
    """

    def __init__(self, job: Job, local_rank: int, report: Callable[[Ending | None, Standing], None]) -> None:
        self.clock, self.orders = Clock(), Orders()
        self.must_hurry = threading.Event()
        """Whether its node is about to go, and so cannot wait for a store that is down."""
        self._job, self._local_rank, self._report = job, local_rank, report
        self._trainer: Trainer | None = None
        self._loop: Loop | None = None
        self._world: World | None = None
        self._rank: int | None = None
        self._first_step: int | None = None
        self._standing = Standing()
        self._has_left, self._leaving = threading.Event(), threading.Lock()
        self._rescue_called_off = threading.Event()
        self._is_hurried_off = False
        # The job has been claimed in this store, even if this rank has not used it yet.
        job.run.store.has_answered = True
        end_forks_with_this_process()
        for number in stop_signals(signal.SIGINT):
            signal.signal(number, lambda *_: self.orders.ask_to_stop())

    def status(self) -> WorkerStatus | None:
        """None from the start of an attempt until its loop exists."""
        loop = self._loop
        return loop.recorder.status() if loop and loop.orders is self.orders else None

    def warm_up(self, rank: int, size: int) -> None:
        """Build and compile while the others train."""
        try:
            device = pick_device(self._job.config.train.device, self._local_rank)
            self._trainer = start_on_standby(self._job, rank, size, device, self.clock)
        except (Exception, SystemExit) as error:
            self._report(self._explain(error), Standing(can_go_on=False))
        else:
            self.clock.leave(is_orderly=True)
            self._report(None, Standing(is_warm=True))

    def expect(self, orders: Orders) -> None:
        """Announce the next attempt, from any thread. The main thread then calls `take_part`."""
        self._rescue_called_off.set()
        self._note_claim()
        self.clock.touch()
        self.orders, self._has_left, self._is_hurried_off = orders, threading.Event(), False
        threading.Thread(target=self._watch, args=(orders, self._has_left), name="watch", daemon=True).start()

    def take_part(
        self, rank: int, size: int, open_store: Callable[[], Any], claim: Callable[[World], None] = lambda _: None
    ) -> None:
        """`claim` gives the orders their attempt's number, where no launcher does."""
        self._rank, has_left = rank, self._has_left
        try:
            self._loop = self._join(rank, size, open_store, claim)
            ending = self._loop.train()
        except GroupBrokenError as error:
            self._leave(has_left, self._explain(error), can_go_on=True)
        except (Exception, SystemExit) as error:
            self._leave(has_left, self._explain(error), can_go_on=isinstance(error, SupersededError))
        else:
            # A rank that exits would otherwise cut off one that is still in the last collective.
            self.wait_for_peers()
            self._leave(has_left, ending, can_go_on=True, is_orderly=True)

    def wait_for_peers(self) -> None:
        with contextlib.suppress(GroupBrokenError):
            if self._world:
                self._world.barrier()

    def prepare_rescue(self) -> Callable[[], None]:
        """A function that stores the state that this worker holds, unless another attempt is expected first."""
        self._note_claim()
        trainer, loop, rank = self._trainer, self._loop, self._rank or 0
        self._rescue_called_off = called_off = threading.Event()
        if trainer is None or self._standing.step is None:
            return lambda: None
        writer, saves = trainer.writer, trainer.notes.saves

        def save() -> None:
            has_saved = rescue(writer, trainer.state, saves, rank, called_off, self.must_hurry)
            saves.is_waiting = False
            if loop and (has_saved or saves.error) and not called_off.is_set():
                loop.recorder.stand_in()

        return save

    def finish(self) -> None:
        """Wait until the store and the trackers have the last attempt's record."""
        if self._loop:
            self._loop.recorder.finish()

    def _join(self, rank: int, size: int, open_store: Callable[[], Any], claim: Callable[[World], None]) -> Loop:
        job, orders, clock, earlier = self._job, self.orders, self.clock, self._world
        clock.rejoin()
        if self._trainer and self._trainer.state.is_whole and orders.after:
            self._trainer.notes.prior.note_ending(orders.after, orders.fault)
        if earlier:
            # Every rank that lives has reported by now, so none can take what an abort leaves for a finished sum.
            with clock.during(Phase.JOINING):
                self._abort(earlier)
        device = pick_device(job.config.train.device, self._local_rank)
        self._world = world = World(rank, size, device, orders.broken)
        if orders.is_in_place:
            clock.enter(Phase.WAITING)
        world.meet(open_store)
        claim(world)
        if not orders.is_in_place:
            world.connect()
            self._trainer = start_from_store(job, orders.attempt.result(), world, clock, self._note_first_step)
            return Loop(self._trainer, world, clock, orders)
        clock.enter(Phase.JOINING)
        world.connect()
        handover = Handover(job, self._trainer, world, clock)
        self._note_first_step(handover.step)
        if handover.must_build:
            self._trainer = self._loop = None
        self._trainer = handover.fit(self._trainer)
        handover.complete(self._trainer)
        return Loop(self._trainer, world, clock, orders, handover.source, self._loop)

    def _note_first_step(self, step: int) -> None:
        self._first_step = step

    def _abort(self, world: World) -> None:
        try:
            world.abort()
        except Genk8sError:
            # A device that cannot even be freed is not read any more.
            self._trainer = None
            raise

    def _note_claim(self) -> None:
        if self.orders.attempt.done() and self._trainer and self._trainer.state.is_whole:
            self._trainer.notes.attempt = self.orders.attempt.result()

    def _watch(self, orders: Orders, has_left: threading.Event) -> None:
        phase, stopped_at, broken_at = self.clock.phase, 0.0, 0.0
        while not has_left.wait(_WATCH_SECONDS):
            now, before, phase = time.monotonic(), phase, self.clock.phase
            if orders.hurry.is_set() and not orders.broken.is_set():
                stopped_at = stopped_at if stopped_at and phase == before else now
                if phase in _STOP_PATIENCE and now - stopped_at >= _STOP_PATIENCE[phase]:
                    self._is_hurried_off = True
                    orders.broken.set()
            if orders.broken.is_set():
                broken_at = broken_at or now
                patience = _SHORT_ANSWER_SECONDS if phase in (Phase.STARTUP, Phase.EVALUATION) else _ANSWER_SECONDS
                if orders.has_hung.is_set() or now - broken_at > patience:
                    self._leave(has_left, self._explain(GroupBrokenError()), can_go_on=False)

    def _leave(self, has_left: threading.Event, ending: Ending, can_go_on: bool, is_orderly: bool = False) -> None:
        with self._leaving:
            if has_left.is_set():
                return
            has_left.set()
            if not is_orderly:
                self.orders.broken.set()
            if ending.is_fatal:
                self.must_hurry.set()
            can_go_on &= not self.orders.has_hung.is_set()
            trainer, is_whole = self._trainer, False
            try:
                if self._loop:
                    self._loop.leave(is_orderly)
                self.clock.leave(is_orderly)
                if trainer and World.alone(trainer.device).mark()(DEVICE_SECONDS):
                    is_whole = trainer.state.roll_back() if can_go_on else trainer.state.freeze(_UPDATE_SECONDS)
                    if can_go_on and not is_whole:
                        trainer.state.discard()
                elif trainer:
                    log.warning("The device of rank %s does not finish its work, so its state is given up.", self._rank)
                    can_go_on = False
            except Exception:
                log.exception("The attempt could not be wound up.")
                can_go_on = False
            step = trainer.state.step if trainer and is_whole else None
            self._standing = Standing(step, trainer is not None, can_go_on, is_orderly)
        self._report(ending, self._standing)

    def _explain(self, error: BaseException) -> Ending:
        step = self._loop.training.state.step if self._loop else self._first_step
        if isinstance(error, GroupBrokenError):
            if self._is_hurried_off or not str(error):
                return Ending(Cause.PREEMPTED if self._is_hurried_off else None)
            log.warning("Lost the other ranks: %s", str(error).partition("\n")[0][:_LONGEST_QUOTE])
            return Ending(None, Failure(str(error), self._rank, step))
        if isinstance(error, SupersededError):
            return Ending(Cause.SUPERSEDED)
        if isinstance(error, Genk8sError):
            # Neither a refusal by the store nor a missing GPU is the user's mistake here. Both worked when this attempt
            # began, and may work in the next.
            is_mistake = isinstance(error, UserError) and not isinstance(error, StoreError | MissingGpuError)
            is_fatal = is_mistake or isinstance(error, CannotSaveError)
            return Ending(Cause.ERROR, Failure(str(error), self._rank, step), is_mistake, is_fatal)
        trace = own_frames_first(error)
        print(trace, end="", file=sys.stderr)
        return Ending(Cause.ERROR, Failure(located(error), self._rank, step, trace))
