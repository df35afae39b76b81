"""The training loop."""

import functools
import logging
import time
from collections.abc import Iterator
from typing import Any

import torch

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import over_phases
from genk8s_trainers.engine.best_keeper import BestKeeper
from genk8s_trainers.engine.eval_runner import EvalRunner
from genk8s_trainers.engine.gradients import Share
from genk8s_trainers.engine.health import CHECK_EVERY
from genk8s_trainers.engine.meter import Meter
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.profiling import Profiler
from genk8s_trainers.engine.recorder import Recorder
from genk8s_trainers.engine.replicas import Peer, Replicas
from genk8s_trainers.engine.sampler import loads_of, micro_batches_of
from genk8s_trainers.engine.saver import Saver
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.trainer import Trainer
from genk8s_trainers.engine.updater import Updater
from genk8s_trainers.hardware.network import time_all_reduce
from genk8s_trainers.hardware.pace import Pace
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.runs.attempts import Ending, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.forking import way_back
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)


class Loop:
    """One rank's part in one attempt. The rank `writer` stores the attempt's record."""

    def __init__(
        self,
        trainer: Trainer,
        world: World,
        clock: Clock,
        orders: Orders,
        writer: int = 0,
        earlier: "Loop | None" = None,
        peers: list[Peer] | None = None,
    ) -> None:
        self.trainer, self.training, self._state = trainer, trainer.training, trainer.state
        self._config, self._world, self._clock, self.orders = trainer.job.config, world, clock, orders
        self._prior, self._has_left = trainer.notes.prior, False
        train, recovery = self._config.train, self._config.recovery
        self._replicas = replicas = Replicas(trainer.state, world, clock, recovery.compare_bits, peers)
        micro_batches = micro_batches_of(train, world.rank, world.size)
        self.share = Share(world, clock, micro_batches, replicas if recovery.compare_bits else None)
        machines = [peer.machine for peer in replicas.peers]
        self._pace = Pace(world, machines, functools.partial(loads_of, train), recovery)
        self._meter = Meter(world, clock)
        self._saver = Saver(trainer.writer, trainer.state, world, trainer.notes.saves, orders.attempt)
        self._saver.check_state = replicas.compare
        self.recorder: Recorder = Recorder(
            trainer, world, clock, orders, world.rank == writer, earlier.recorder if earlier else None
        )
        self.recorder.flops_per_step = trainer.flops_per_sample * self.share.samples
        keeper = BestKeeper(trainer.training, trainer.job.run, self._saver, may_log=world.rank == 0)
        self._eval_runner = EvalRunner(trainer.training, self.recorder, world, clock, keeper)
        self._profiler = Profiler(trainer.job.run.store, self._config, world, clock)

    def train(self) -> Ending:
        """Train to the last step and store it, or until any rank is told to stop. Raises `GroupBrokenError`."""
        config, training, state, saver = self._config, self.training, self._state, self._saver
        steps, first_step, is_handed_over = self._start(), state.step, False
        self._profiler.open()
        while state.step < training.last_step:
            lr, (is_profiled, *flags) = self._step(steps)
            must_stop, must_save, is_superseded, any_overdue, any_busy, is_hopeless = flags
            if is_profiled:
                self._meter.note_profiling()
                self._profiler.after_step(state.step, training.last_step)
            if state.step == first_step + 1:
                with self._clock.during(Phase.COMMUNICATION):
                    state.follow_changes(self._world)
                    state.check_can_be_saved()
            if is_superseded:
                raise self.recorder.superseded or SupersededError("A later attempt has taken over this run.")
            if is_hopeless:
                raise saver.cannot_save()
            has_diverged = is_due(state.step, CHECK_EVERY) and training.updaters.divergence(state.step)
            is_end = state.step == training.last_step or has_diverged
            if is_end or must_stop or is_due(state.step, config.log.every_steps):
                self.recorder.window(self._meter.read(), lr)
            self._review_pace()
            if is_end or must_stop:
                is_handed_over = not (is_end or must_save)
                break
            if saver.wants_to_save(any_overdue):
                with self._clock.during(Phase.CHECKPOINT):
                    saver.save_or_put_off(any_busy)
            self._eval_runner.run_due()

        self._clock.enter(Phase.CHECKPOINT)
        if is_handed_over:
            # Fewer ranks may be left afterwards, and no majority among them.
            self._replicas.compare()
            saver.finish_milestone()
            return Ending(Cause.PREEMPTED)
        saver.make_durable()
        saver.final_prune()
        if reason := training.updaters.divergence(state.step, is_end=state.step >= training.total_steps):
            return self._diverged(reason)
        if state.step < training.last_step:
            return Ending(Cause.PREEMPTED)
        self._eval_runner.run_final(self._prior, first_step)
        if config.checkpoint.best_score:
            saver.final_prune()
        return Ending(Cause.FINISHED if state.step >= training.total_steps else Cause.STOPPED)

    def leave(self, is_orderly: bool) -> None:
        """End the attempt, from any thread, and without waiting for anything."""
        if not self._has_left:
            self._has_left = True
            self._clock.leave(is_orderly)
            self._saver.release()
            self._profiler.close(is_orderly)
            self.recorder.close()

    def _review_pace(self) -> None:
        if self._pace.is_due:
            with self._clock.during(Phase.COMMUNICATION):
                self._pace.review()
            self.recorder.slowness = self._pace.finding

    def _time_network(self) -> None:
        """Once a job, and again when it first spans nodes. A recovery in place therefore never waits for it."""
        notes, spans_nodes = self.trainer.notes, len({peer.name for peer in self._replicas.peers}) > 1
        if self._world.size > 1 and (notes.network is None or spans_nodes > notes.network["spans_nodes"]):
            notes.network = time_all_reduce(self._world, spans_nodes)

    def _diverged(self, reason: str) -> Ending:
        self.recorder.has_diverged = True
        advice = self._world.from_rank_0(lambda: way_back(self.trainer.job.run, self._config))
        failure = Failure(f"The run has diverged: {reason}.\n{advice}", self._world.rank, self._state.step)
        return Ending(Cause.DIVERGED, failure, is_fatal=True)

    def _start(self) -> Iterator[list[Any]]:
        training, world, share, first = self.training, self._world, self.share, self._state.step
        if first >= training.last_step:
            return iter(())
        log.info(
            "Rank %d of %d trains on %s from step %d to %d: %s, %s of each %d.",
            *(world.rank, world.size, world.device, first, training.last_step),
            counted(training.parameter_count, "parameter"),
            counted(share.samples, "sample"),
            self._config.train.global_batch,
        )
        if not self._prior.job_has_stepped:
            self._eval_runner.try_out()
        world.barrier()
        self._time_network()
        self._saver.catch_up()
        self._eval_runner.catch_up(self._prior)
        self.trainer.sizes_seen |= {part.size for part in share.micro_batches}
        return self.trainer.loader.load(range(first, training.last_step), share.micro_batches)

    def _step(self, steps: Iterator[list[Any]]) -> tuple[float, list[bool]]:
        """Train one step. Returns the first parameter group's rate, and for each of `_flags` if any rank raised it."""
        training, state, gradients, step = self.training, self._state, self.trainer.gradients, self._state.step
        self._clock.enter(Phase.DATA)
        begun = time.monotonic()
        batches = next(steps)
        self._clock.enter(Phase.COMPUTE)
        training.begin_step(step)
        # When sharded, `begin_step` waits for the data of the node's other processes, so it does not count as compute.
        data_seconds, computed = time.monotonic() - begun, self._clock.phase_seconds()[Phase.COMPUTE]
        factor, updaters, scalars, norms = training.lr_factor(step), list(training.updaters), {}, []
        # An update that more passes follow must be one that can be taken back, since their group may break.
        last = None if updaters[-1].optimizer.needs_closure else updaters[-1]
        for updater in updaters:
            scalars[updater.phase], flags = gradients.compute(
                self.share, step, batches, updater.loss_scale, updater.phase, self._flags
            )
            if updater is not last:
                state.hold(updater)
                norms.append(updater.apply(step, factor, functools.partial(self._compute_again, batches, updater)))
        with state.advancing(self._config.train.global_batch):
            if last:
                norms.append(last.apply(step, factor))
            training.ema.update(step)
        self._meter.add(over_phases(scalars), functools.reduce(torch.hypot, norms))
        self._pace.add(self._clock.phase_seconds()[Phase.COMPUTE] - computed, data_seconds)
        self._clock.finish_step(is_redone=step < self._prior.highest_step)
        return updaters[0].optimizer.learning_rate(factor), flags

    def _flags(self) -> list[bool]:
        orders, saver, is_superseded = self.orders, self._saver, bool(self.recorder.superseded)
        stopping = [orders.stop.is_set(), orders.save.is_set()]
        return [self._profiler.is_busy, *stopping, is_superseded, saver.is_overdue, saver.is_busy, saver.is_hopeless]

    def _compute_again(self, batches: list[Any], updater: Updater) -> float:
        self.trainer.gradients.compute(self.share, self._state.step, batches, updater.loss_scale, updater.phase)
        return self.trainer.gradients.total_loss(self._world)
