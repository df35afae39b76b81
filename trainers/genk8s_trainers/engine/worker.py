"""A worker: one rank, which goes from attempt to attempt and keeps its trainer."""

import contextlib
import logging
import signal
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import DEVICE_SECONDS, GroupBrokenError, World, pick_device
from genk8s_trainers.engine.endings import ending_for
from genk8s_trainers.engine.handover import Handover
from genk8s_trainers.engine.loop import Loop
from genk8s_trainers.engine.memory import describe_full_device, peak_bytes_of
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.preflight import preflight
from genk8s_trainers.engine.replicas import ReplicasDifferError
from genk8s_trainers.engine.rescue import Rescue
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.engine.trainer import Job, Trainer, start_from_store, start_on_standby
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.monitoring.status import Standing, WorkerStatus
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Ending, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_attempt, check_is_idle
from genk8s_trainers.runs.resuming import check_resumable
from genk8s_trainers.utils.process import end_forks_with_this_process, stop_signals

log = logging.getLogger(__name__)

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
    job, code = (
        Job(uuid.uuid4().hex, family, config, run, (1,), Node(0, 1) if config.train.shard else None),
        family.pin_code().digests,
    )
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
                    Rescue(loop.trainer, 0, now).run()
                loop.recorder.finish()
            attempt.end(ending.cause or Cause.ERROR, ending.failure)
    if ending.failure:
        raise Genk8sError(ending.failure.message)
    return loop


def open_loop(job: Job, attempt: int, world: World) -> Loop:
    """The loop of a claimed attempt that no other follows in this process."""
    clock = Clock()
    if job.node:
        job.node.connect(world.device)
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
        self._starting: Training | None = None
        self._standing = Standing()
        self._has_left, self._leaving = threading.Event(), threading.Lock()
        self._rescue: Rescue | None = None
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
            self._trainer = start_on_standby(self._job, rank, size, self._take_device(), self.clock)
        except (Exception, SystemExit, GroupBrokenError) as error:
            self._report(self._explain(error), Standing(can_go_on=False))
        else:
            self.clock.leave(is_orderly=True)
            self._report(None, Standing(is_warm=True))

    def expect(self, orders: Orders) -> None:
        """Announce the next attempt, from any thread. The main thread then calls `take_part`."""
        if self._rescue:
            self._rescue.call_off()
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
            self._leave(has_left, self._explain(error), can_go_on=self._leave_node())
        except (Exception, SystemExit) as error:
            # A corrupt rank gets a new process, since what it does not share with others may be wrong too.
            is_sound = error.is_sound if isinstance(error, ReplicasDifferError) else isinstance(error, SupersededError)
            self._leave(has_left, self._explain(error), can_go_on=is_sound and self._leave_node())
        else:
            # A rank that exits would otherwise cut off one that is still in the last collective.
            self.wait_for_peers()
            self._leave(has_left, ending, can_go_on=self._leave_node(), is_orderly=True)

    def wait_for_peers(self) -> None:
        with contextlib.suppress(GroupBrokenError):
            if self._world:
                self._world.barrier()

    def prepare_rescue(self) -> Callable[[], None]:
        """A function that stores the state that this worker holds, unless another attempt is expected first."""
        self._note_claim()
        if self._trainer is None or self._standing.step is None:
            return lambda: None
        loop, orders, saves = self._loop, self.orders, self._trainer.notes.saves
        rescue = self._rescue = Rescue(self._trainer, self._rank or 0, self.must_hurry)

        def save() -> None:
            if (rescue.run() or saves.error) and loop and self.orders is orders:
                loop.recorder.store()

        return save

    def finish(self) -> None:
        """Wait until the store and the trackers have the last attempt's record."""
        if self._loop:
            self._loop.recorder.finish()

    def _join(self, rank: int, size: int, open_store: Callable[[], Any], claim: Callable[[World], None]) -> Loop:
        job, orders, clock, earlier = self._job, self.orders, self.clock, self._world
        clock.rejoin()
        if job.node:
            job.node.begin_attempt()
        if self._trainer and self._trainer.state.is_whole and orders.after:
            self._trainer.notes.prior.note_ending(orders.after, orders.fault)
        if earlier:
            # Every rank that lives has reported by now, so none can take what an abort leaves for a finished sum.
            with clock.during(Phase.JOINING):
                self._abort(earlier)
        if self._rescue:
            self._rescue.await_staging()
        self._world = world = World(rank, size, self._take_device(), orders.broken)
        if orders.is_in_place:
            clock.enter(Phase.WAITING)
        world.meet(open_store)
        claim(world)
        if not orders.is_in_place:
            world.connect(job.parts)
            self._trainer = start_from_store(job, orders.attempt.result(), world, clock, self._note_built)
            return Loop(self._trainer, world, clock, orders)
        clock.enter(Phase.JOINING)
        world.connect(job.parts)
        handover = Handover(job, self._trainer, world, clock)
        self._first_step = handover.step
        if handover.must_build:
            self._trainer = self._loop = self._starting = None
        self._trainer = handover.fit(self._trainer)
        handover.complete(self._trainer)
        return Loop(self._trainer, world, clock, orders, handover.writer, self._loop, handover.peers)

    def _take_device(self) -> torch.device:
        device = pick_device(self._job.config.train.device, self._local_rank)
        if self._job.node:
            self._job.node.connect(device)
        return device

    def _leave_node(self) -> bool:
        """Whether the other processes that share its model are still there."""
        try:
            if self._job.node:
                self._job.node.leave()
        except GroupBrokenError:
            return False
        return True

    def _note_built(self, training: Training) -> None:
        self._first_step, self._starting = training.state.step, training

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
            trainer, is_whole, is_stuck = self._trainer, False, False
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
                    # A sharded model's device may only be waiting for another process of its node.
                    can_go_on, is_stuck = False, self.orders.has_hung.is_set() and self._job.node is None
            except Exception:
                log.exception("The attempt could not be wound up.")
                can_go_on = False
            step = trainer.state.step if trainer and is_whole else None
            self._standing = Standing(step, trainer is not None, can_go_on, is_orderly, is_stuck)
        self._report(ending, self._standing)

    def _explain(self, error: BaseException) -> Ending:
        step = self._loop.training.state.step if self._loop else self._first_step
        if self._is_hurried_off and isinstance(error, GroupBrokenError):
            return Ending(Cause.PREEMPTED)
        ending = ending_for(error, self._rank, step)
        if isinstance(error, torch.OutOfMemoryError) and self._world and ending.failure:
            training = self._trainer.training if self._trainer else self._starting
            ending.failure.message = describe_full_device(
                self._job.config.train, training, peak_bytes_of(self._world.device)
            )
        return ending
