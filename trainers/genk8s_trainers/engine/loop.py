"""The training loop."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from genk8s_trainers.checkpoints.save import Writer
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import over_phases
from genk8s_trainers.engine.compile_cache import CompiledCode
from genk8s_trainers.engine.dry_run import dry_run
from genk8s_trainers.engine.eval_runner import EvalRunner
from genk8s_trainers.engine.gradients import ExactGradients, FloatGradients
from genk8s_trainers.engine.health import CHECK_EVERY
from genk8s_trainers.engine.loader import load_steps
from genk8s_trainers.engine.meter import Meter
from genk8s_trainers.engine.previews import with_copies
from genk8s_trainers.engine.recorder import Recorder
from genk8s_trainers.engine.saver import Saver
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.setup import set_up
from genk8s_trainers.engine.updater import Updater
from genk8s_trainers.family import Family
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Ending, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.forking import way_back
from genk8s_trainers.runs.prior_attempts import PriorAttempts, prior_attempts_of
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

_UPDATE_SECONDS = 10.0
"""How long an emergency save waits for an update that is under way."""


class Loop:
    """One rank's part in one attempt."""

    def __init__(self, family: Family, config: Config, run: Run, attempt: Attempt, world: World, clock: Clock) -> None:
        self._config, self._run, self._world, self._clock = config, run, world, clock
        # The attempt has been claimed in this store, even if this rank has not used it yet.
        run.store.has_answered = True
        self._prior = prior = PriorAttempts(
            **world.from_rank_0(lambda: dataclasses.asdict(prior_attempts_of(run, attempt.number)))
        )
        clock.count_from(prior.held_since, prior.is_recovery)
        self.training = training = set_up(family.load_task(), config, run, world)
        self._state = training.state
        summing = ExactGradients if config.train.exact else FloatGradients
        self._gradients = summing(training.model, config.train, world, clock, training.updaters.phases)
        self._compiled = CompiledCode(attempt, world, self._gradients.micro_batches) if config.train.compile else None
        self._meter = Meter(world, clock, self._gradients.waits)
        facts = (training.total_steps, training.data_fingerprint, training.origin, training.build_seed)
        writer = Writer(run, attempt.number, config, *facts)
        self._saver = Saver(writer, training.state, world, training.restored, prior.job_has_saved)
        self.recorder = Recorder(training, run, attempt, world, clock, self._saver, prior)
        self._eval_runner = EvalRunner(training, self.recorder, world, clock)

    def train(self, stop: threading.Event) -> Ending:
        """Train to the last step, or until `stop` is set on any rank. Either way the step reached is stored."""
        config, training, state, saver = self._config, self.training, self._state, self._saver
        steps, first_step = self._start(), state.step
        while state.step < training.last_step:
            lr, agreed = self._step(steps, stop)
            with self._clock.during(Phase.COMMUNICATION):
                must_stop, is_superseded, any_overdue, any_busy, is_hopeless = agreed()
                if state.step == first_step + 1:
                    state.follow_changes(self._world)
                    state.check_can_be_saved()
            if is_superseded:
                raise self.recorder.superseded or SupersededError("A later attempt has taken over this run.")
            if is_hopeless:
                raise saver.cannot_save()
            has_diverged = is_due(state.step, CHECK_EVERY) and training.updaters.divergence(state.step)
            is_last = state.step == training.last_step or must_stop or has_diverged
            if is_last or is_due(state.step, config.log.every_steps):
                self.recorder.window(self._meter.read(), lr)
            if is_last:
                break
            if saver.wants_to_save(any_overdue):
                with self._clock.during(Phase.CHECKPOINT):
                    saver.save_or_put_off(any_busy)
            self._eval_runner.run_due()

        self._clock.enter(Phase.CHECKPOINT)
        saver.make_durable()
        saver.final_prune()
        if reason := training.updaters.divergence(state.step, is_end=state.step >= training.total_steps):
            return self._diverged(reason)
        if state.step < training.last_step:
            return Ending(Cause.PREEMPTED)
        self._eval_runner.run_final(self._prior, first_step)
        return Ending(Cause.FINISHED if state.step >= training.total_steps else Cause.STOPPED)

    def leave(self, is_orderly: bool, may_wait: bool = False) -> None:
        """End the attempt, from any thread. If it broke off, save the last finished step where that can be done."""
        # After a failure a GPU may be stuck in a collective, and a copy would wait behind it for ever.
        is_idle = self._clock.phase == Phase.EVALUATION or self._saver.stats.is_waiting
        can_copy = self._world.device.type == "cpu" or self._world.size == 1 or is_idle
        self._clock.leave(is_orderly)
        has_saved = False
        try:
            if not is_orderly and can_copy and self._state.freeze(_UPDATE_SECONDS):
                has_saved = self._saver.emergency_save(may_wait)
        finally:
            self.recorder.close(stands_in_for_rank_0=has_saved)

    def _diverged(self, reason: str) -> Ending:
        self.recorder.has_diverged = True
        advice = self._world.from_rank_0(lambda: way_back(self._run, self._config))
        failure = Failure(f"The run has diverged: {reason}.\n{advice}", self._world.rank, self._state.step)
        return Ending(Cause.DIVERGED, failure, is_fatal=True)

    def _start(self) -> Iterator[list[Any]]:
        training, gradients, world, first = self.training, self._gradients, self._world, self._state.step
        for change in self._prior.changes if world.rank == 0 else ():
            log.warning("%s, from step %d.", change, first)
        if first >= training.last_step:
            if world.rank == 0:
                log.info("The run is at step %d already. To go on, raise train.steps or train.stop_at.", first)
            return iter(())
        for updater in training.updaters:
            if updater.divergence(first):
                # The user has resumed a run that had diverged, perhaps with a remedy, so it is judged anew.
                updater.health.forget_skips()
            elif self._prior.learns_otherwise:
                updater.health.suspect(first)
        log.info(
            "Rank %d of %d trains on %s from step %d to %d: %s, %s of each %d.",
            *(world.rank, world.size, world.device, first, training.last_step),
            counted(sum(p.numel() for p in training.model.parameters() if p.requires_grad), "parameter"),
            counted(sum(part.size for part in gradients.micro_batches), "sample"),
            self._config.train.global_batch,
        )
        planned = range(first, training.last_step)
        steps = load_steps(
            training.dataset, self._config, gradients.micro_batches, planned, world.device, training.origin
        )
        batches = next(steps)
        with self._state.dry_running(world):
            # The model may need what `begin_step` gives it. The first step calls that again, so it gets copies here.
            with with_copies(training.model, {}):
                training.begin_step(first)
            flops_per_sample = dry_run(training, gradients, batches[0], world) / gradients.micro_batches[0].size
            self.recorder.flops_per_step = flops_per_sample * sum(part.size for part in gradients.micro_batches)
            if world.size > 1 or self._compiled:
                # DDP rebuilds its buckets after its first pass, which changes the order of the sums. That pass is made
                # here, so that a resumed run rounds exactly as an uninterrupted one.
                with self._compiled.reusing() if self._compiled else contextlib.nullcontext():
                    for updater in training.updaters:
                        gradients.compute(first, batches, updater.loss_scale, updater.phase)
            if not self._prior.job_has_stepped:
                self._eval_runner.try_out()
        world.barrier()
        return itertools.chain([batches], steps)

    def _step(self, steps: Iterator[list[Any]], stop: threading.Event) -> tuple[float, Callable[[], list[bool]]]:
        """Train one step. Returns the first parameter group's rate, and a function that gives all ranks' flags."""
        training, state, saver, step = self.training, self._state, self._saver, self._state.step
        self._clock.enter(Phase.DATA)
        batches = next(steps)
        self._clock.enter(Phase.COMPUTE)
        training.begin_step(step)
        factor, updaters, scalars, norms = training.lr_factor(step), list(training.updaters), {}, []
        for updater in updaters:
            scalars[updater.phase] = self._gradients.compute(step, batches, updater.loss_scale, updater.phase)
            closure = functools.partial(self._compute_again, step, batches, updater)
            if updater is not updaters[-1]:
                state.hold(updater)
                norms.append(updater.apply(step, factor, closure))
                continue
            # The ranks have just met to sum their gradients, so flags that are sent now arrive during the update.
            agreed = self._world.start_any(
                stop.is_set(), bool(self.recorder.superseded), saver.is_overdue, saver.is_busy, saver.is_hopeless
            )
            with state.advancing(self._config.train.global_batch):
                norms.append(updater.apply(step, factor, closure))
                training.ema.update(step)
        self._meter.add(over_phases(scalars), functools.reduce(torch.hypot, norms))
        self._clock.finish_step(is_redone=step < self._prior.highest_step)
        return updaters[0].optimizer.learning_rate(factor), agreed

    def _compute_again(self, step: int, batches: list[Any], updater: Updater) -> float:
        self._gradients.compute(step, batches, updater.loss_scale, updater.phase)
        return self._gradients.total_loss()
