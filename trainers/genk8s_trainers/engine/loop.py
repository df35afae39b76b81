"""The training loop."""

import contextlib
import dataclasses
import itertools
import logging
import threading
from collections.abc import Iterator

from genk8s_trainers.checkpoints.saver import Saver
from genk8s_trainers.checkpoints.writing import Writer
from genk8s_trainers.config import Config
from genk8s_trainers.engine.clock import Clock, Phase
from genk8s_trainers.engine.compiled import CompiledCode
from genk8s_trainers.engine.evaluation import evaluate
from genk8s_trainers.engine.gradients import ExactGradients, FloatGradients
from genk8s_trainers.engine.loader import load_steps
from genk8s_trainers.engine.meter import Meter
from genk8s_trainers.engine.recorder import Recorder
from genk8s_trainers.engine.sampling import draw_previews
from genk8s_trainers.engine.schedules import is_due, lr_factor
from genk8s_trainers.engine.setup import rehearse, set_up
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.engine.world import World
from genk8s_trainers.family import Family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.past import Past, past_of
from genk8s_trainers.wording import counted

log = logging.getLogger(__name__)

_UPDATE_SECONDS = 10.0
"""How long a rescue waits for an update that is under way."""


class Loop:
    """One rank's part in one attempt."""

    def __init__(self, family: Family, config: Config, run: Run, attempt: Attempt, world: World, clock: Clock) -> None:
        self._config, self._world, self._clock = config, world, clock
        self._past = Past(**world.from_first(lambda: dataclasses.asdict(past_of(run, attempt.number))))
        clock.count_from(self._past.held_since, self._past.is_recovery)
        self.training = training = set_up(family.load_task(), config, run, world)
        self._state = training.state
        summing = ExactGradients if config.train.exact else FloatGradients
        self._gradients = summing(training.model, config.train, world, clock)
        self._compiled = CompiledCode(attempt, world, self._gradients.slices) if config.train.compile else None
        self._meter = Meter(world, clock, self._gradients)
        writer = Writer(run, attempt.number, config, training.total_steps, training.data_fingerprint)
        self._saver = Saver(writer, training.state, world, training.restored)
        self.recorder = Recorder(training, run, attempt, world, clock, self._saver, self._past)

    def train(self, stop: threading.Event) -> Cause:
        """Train to the last step, or until `stop` is set on any rank. Either way the step reached is stored."""
        config, state, saver, last_step = self._config, self._state, self._saver, self.training.last_step
        steps = self._start()
        while state.step < last_step:
            lr = self._step(steps)
            with self._clock.during(Phase.COMMUNICATION):
                must_stop, is_superseded, any_overdue, any_busy = self._world.any(
                    stop.is_set(), bool(self.recorder.superseded), saver.is_overdue, saver.is_busy
                )
            if is_superseded:
                raise self.recorder.superseded or SupersededError("A later attempt has taken over this run.")
            is_last = state.step == last_step
            if is_last or must_stop or is_due(state.step, config.log.every_steps):
                self.recorder.window(self._meter.read(), lr)
            if must_stop:
                break
            if is_last or saver.wants_to_save(any_overdue):
                with self._clock.during(Phase.CHECKPOINT):
                    saver.save_or_put_off(any_busy)
            self._look(is_last)

        self._clock.enter(Phase.CHECKPOINT)
        saver.make_durable()
        saver.prune_for_good()
        if state.step < last_step:
            return Cause.PREEMPTED
        return Cause.FINISHED if state.step >= self.training.total_steps else Cause.STOPPED

    def leave(self, is_orderly: bool) -> None:
        """End the attempt, from any thread. If it broke off, save the last finished step where that can be done."""
        # After a failure a GPU may be stuck in a collective, and a copy would wait behind it for ever.
        can_copy = self._world.device.type == "cpu" or self._world.size == 1 or self._clock.phase == Phase.EVALUATION
        self._clock.leave(is_orderly)
        has_rescued = False
        try:
            if not is_orderly and can_copy and self._state.freeze(_UPDATE_SECONDS):
                has_rescued = self._saver.rescue()
        finally:
            self.recorder.close(stands_in_for_first=has_rescued)

    def _start(self) -> Iterator[list[Batch]]:
        training, gradients, world, first = self.training, self._gradients, self._world, self._state.step
        if first >= training.last_step:
            if world.rank == 0:
                log.info("The run is at step %d already. To go on, raise train.steps or train.stop_at.", first)
            return iter(())
        log.info(
            "Rank %d of %d trains on %s from step %d to %d: %s, %s of each %d.",
            *(world.rank, world.size, world.device, first, training.last_step),
            counted(sum(p.numel() for p in training.model.parameters() if p.requires_grad), "parameter"),
            counted(sum(part.size for part in gradients.slices), "sample"),
            self._config.train.global_batch,
        )
        planned = range(first, training.last_step)
        steps = load_steps(training.dataset, self._config, gradients.slices, planned, world.device)
        batches = next(steps)
        flops_per_sample = rehearse(training, batches[0], world.device) / gradients.slices[0].size
        self.recorder.flops_per_step = flops_per_sample * sum(part.size for part in gradients.slices)
        if world.size > 1 or self._compiled:
            # DDP lays out its buckets anew after its first pass, which would change the sums of a resumed run.
            with self._compiled.reusing() if self._compiled else contextlib.nullcontext():
                gradients.compute(first, batches, training.updater.loss_scale)
        self._state.reset_buffers()
        world.barrier()
        return itertools.chain([batches], steps)

    def _step(self, steps: Iterator[list[Batch]]) -> float:
        training, config, step = self.training, self._config, self._state.step
        self._clock.enter(Phase.DATA)
        batches = next(steps)
        self._clock.enter(Phase.COMPUTE)
        training.task.begin_step(training.model, step)
        scalars = self._gradients.compute(step, batches, training.updater.loss_scale)
        lr = config.optim.lr * lr_factor(config.schedule, step, training.total_steps, config.optim.lr)
        with self._state.advancing(config.train.global_batch):
            norm = training.updater.apply(step, lr)
            training.ema.update(step)
        self._meter.add(scalars, norm)
        self._clock.finish_step(is_redone=step < self._past.highest_step)
        return lr

    def _look(self, is_last: bool) -> None:
        """Draw previews and evaluate, if either is due."""
        training, config, world = self.training, self._config, self._world
        previews, evaluates = (
            bool(every) and (is_last or is_due(self._state.step, every))
            for every in (config.preview.every_steps, config.eval.every_steps)
        )
        if not (previews or evaluates):
            return
        weights = training.ema.applied() if config.sample.ema else contextlib.nullcontext()
        with self._clock.during(Phase.EVALUATION), weights:
            if previews and world.rank == 0:
                self.recorder.previews(draw_previews(training.task, training.model, training.dataset, world.device))
            if evaluates:
                self.recorder.scores(evaluate(training.task, training.model, world, self._clock.touch))
            self._state.reset_buffers()
            # The other ranks wait here, where a long wait is not taken for a hang.
            world.barrier()
