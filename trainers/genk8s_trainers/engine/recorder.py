"""Telling the outside how training goes: the log, the run's history and progress, trackers and metrics."""

import collections
import dataclasses
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.meter import Window
from genk8s_trainers.engine.orders import Orders
from genk8s_trainers.engine.task import File
from genk8s_trainers.engine.trainer import Trainer
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.records import Finding
from genk8s_trainers.monitoring.gpu import read_gpu
from genk8s_trainers.monitoring.phase_clock import Clock
from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.monitoring.trackers import Trackers
from genk8s_trainers.runs.attempt_log import AttemptLog
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, AttemptProgress, SupersededError, number_when_claimed
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.secrets import mask
from genk8s_trainers.utils.formatting import duration
from genk8s_trainers.utils.threads import in_thread

log = logging.getLogger(__name__)

_HISTORY_SECONDS = 2.0
"""How long new trackers leave the attempt before to store its history, from which they catch up."""


@dataclasses.dataclass
class _Counts:
    """A rank's totals when an attempt began."""

    step: int
    seconds: dict[str, float]
    checkpoint_failures: int
    evaluation_failures: dict[str, int]


class Recorder:
    """One attempt's. Every rank keeps the history, so that any survivor can store it. A thread of the writer does."""

    _log: AttemptLog
    _unstored: list[AttemptLog]

    def __init__(
        self, trainer: Trainer, world: World, clock: Clock, orders: Orders, is_writer: bool, earlier: "Recorder | None"
    ) -> None:
        self.flops_per_step = 0.0
        self.has_diverged = False
        self.slowness: Finding | None = None
        self.superseded: SupersededError | None = None
        self._training, self._run, self._notes = trainer.training, trainer.job.run, trainer.notes
        self._world, self._clock, self._is_writer = world, clock, is_writer
        self._latest: dict[str, Any] = {}
        self._window: Window | None = earlier._window if earlier else None
        self._lr: float | None = earlier._lr if earlier else None
        self._skipped = trainer.training.updaters.skipped()
        self._evaluation_errors: dict[str, str] = {}
        self._closed, self._woken = threading.Event(), threading.Event()
        self._closing_seconds: dict[str, float] | None = None
        self._closing_step: int | None = None
        self._start_step = trainer.state.step
        # A newcomer's time before it joins is no part of the attempt, but a start from the store is.
        self._counted_from: dict[str, float] = (
            earlier._seconds() if earlier else clock.part_seconds() if orders.is_in_place else {}
        )
        self._take_over(earlier, orders)
        self._writing = in_thread(self._keep_storing) if is_writer else None
        orders.attempt.add_done_callback(lambda claimed: self._note_claim(claimed.result(), orders))

    def window(self, window: Window, lr: float) -> None:
        step, last_step = self._training.state.step, self._training.last_step
        before, self._skipped = self._skipped, self._training.updaters.skipped()
        self._window, self._lr = window, lr
        self._add_row(window.scalars | {"lr": lr, "grad_norm": window.grad_norm, "step_seconds": window.step_seconds})
        if self._world.rank == 0:
            scalars = "  ".join(f"{name} {value:.4g}" for name, value in window.scalars.items())
            pace = f"{window.step_seconds:.3g} s/step  {duration(window.step_seconds * (last_step - step))} left"
            log.info("step %d/%d  %s  lr %.3g  norm %.3g  %s", step, last_step, scalars, lr, window.grad_norm, pace)
            for reason, count in self._skipped.items():
                if count > before[reason]:
                    log.warning("Skipped %d updates (%s), %d in all.", count - before[reason], reason, count)

    def scores(self, scores: Mapping[str, float]) -> None:
        self._add_row({f"eval/{name}": value for name, value in scores.items()})
        if self._world.rank == 0:
            listed = "  ".join(f"{name} {value:.4g}" for name, value in scores.items())
            log.info("Evaluation at step %d: %s", self._training.state.step, listed or "this family has no scores")

    def previews(self, drawn: list[File]) -> None:
        step, files = self._training.state.step, [(name, bytes(content)) for name, content in drawn]
        if self._trackers:
            self._trackers.previews(step, files)
        for name, content in files:
            self._run.write_preview(step, name, content)

    def note_evaluation(self, kind: str, error: str | None) -> None:
        """Record how a `preview` or an `evaluation` went."""
        errors = {other: message for other, message in self._evaluation_errors.items() if other != kind}
        if error:
            errors[kind] = mask(f"The {kind} of step {self._training.state.step} failed: {error}")
            self._notes.prior.evaluation_failures[kind] += 1
            if self._world.rank == 0:
                log.error("%s", errors[kind])
        self._evaluation_errors = errors

    def store_history(self) -> None:
        """If this rank is the writer, store it now, and raise if that fails."""
        if self._is_writer:
            number_when_claimed(self._log.number, self._training.config.checkpoint.retry_seconds)
            self._log.progress = self._progress()
            self._log.store(may_be_superseded=True)

    def status(self) -> WorkerStatus:
        training, prior, window = self._training, self._notes.prior, self._window
        flops_per_second = self.flops_per_step / window.step_seconds if window else None
        return WorkerStatus(
            rank=self._world.rank,
            world_size=self._world.size,
            step=training.state.step,
            has_stepped=training.state.step > self._start_step,
            last_step=training.last_step,
            total_steps=training.total_steps,
            samples=training.state.samples,
            lr=self._lr,
            window=dataclasses.asdict(window) if window else None,
            flops_per_second=flops_per_second,
            gpu=read_gpu(self._world.device, training.config.train, flops_per_second),
            skipped=self._skipped,
            has_diverged=self.has_diverged,
            evaluation_failures=dict(prior.evaluation_failures),
            evaluation_errors=self._evaluation_errors,
            restarts=dict(prior.restarts),
            checkpoint=dataclasses.asdict(self._notes.saves),
            device_seconds=self._device_seconds(),
            network=self._notes.network,
            slowness=dataclasses.asdict(self.slowness) if self.slowness else None,
        )

    def close(self) -> None:
        """End the attempt without waiting for the store, and note in the trainer what the next one carries on."""
        prior, self._closing_seconds = self._notes.prior, self._clock.part_seconds()
        self._closing_step = self._training.state.step
        prior.device_seconds, self._counted_from = self._device_seconds(), self._closing_seconds
        if self._training.state.step > self._start_step:
            prior.job_has_stepped, prior.faults = True, []
        self._log.progress = self._progress()
        self._closed.set()
        self._woken.set()

    def store(self) -> None:
        """Store the record now, whichever rank this is."""
        is_last = self._closed.is_set()
        self._log.progress = self._progress()
        try:
            for earlier in list(self._unstored):
                earlier.store(may_be_superseded=True)
                self._unstored = [other for other in self._unstored if other is not earlier]
            if self._log.number.done():
                self._log.store()
                self._is_stored = is_last
        except SupersededError as error:
            self.superseded = error
        except Genk8sError as error:
            log.warning("The run's record was not updated: %s", error)

    def finish(self) -> None:
        """After `close`, wait until the store and the trackers have everything."""
        if self._writing:
            self._writing.result()
            if not self._is_stored:
                self.store()
        if self._trackers:
            self._trackers.close()

    def _take_over(self, earlier: "Recorder | None", orders: Orders) -> None:
        notes, self._is_stored = self._notes, False
        self._unstored = []
        if earlier and not earlier._log.number.done():
            # The store was down for all of the attempt before, so this one's record takes it in.
            self._log, self._unstored = earlier._log, earlier._unstored
            self._began: _Counts = earlier._began
            self._log.number = orders.attempt
        else:
            failures = notes.saves.failures, dict(notes.prior.evaluation_failures)
            self._log = AttemptLog(self._run.store, orders.attempt)
            self._began = _Counts(self._start_step, self._counted_from, *failures)
            if earlier:
                # Only the writer knows which of the older logs it has stored.
                self._unstored = [*(earlier._unstored if earlier._is_writer else ()), earlier._log]
        self._trackers: Trackers | None = earlier._trackers if earlier else None
        if self._world.rank == 0:
            self._trackers = self._trackers or Trackers(self._training.config, self._run)
        elif self._trackers:
            in_thread(self._trackers.close)
            self._trackers = None

    def _note_claim(self, number: int, orders: Orders) -> None:
        self._woken.set()
        if self._trackers:
            # A rank 0 that was pre-empted or evicted may still be closing its own.
            has_left = orders.after in (Cause.PREEMPTED, Cause.EVICTED)
            seconds = self._training.config.track.close_seconds if has_left else _HISTORY_SECONDS
            self._trackers.open(number, seconds if orders.is_in_place else 0.0)

    def _add_row(self, values: dict[str, float]) -> None:
        step = self._training.state.step
        storable = {name: value if math.isfinite(value) else None for name, value in values.items()}
        self._log.add(storable | {"step": step, "time": time.time()})
        self._latest = self._latest | storable | {"step": step}
        if self._trackers:
            self._trackers.scalars(step, values)

    def _keep_storing(self) -> None:
        while not self._closed.is_set():
            self.store()
            self._woken.wait(PROGRESS_SECONDS)
            self._woken.clear()
        self.store()

    def _seconds(self) -> dict[str, float]:
        return self._closing_seconds or self._clock.part_seconds()

    def _device_seconds(self) -> dict[str, float]:
        spent, earlier = _minus(self._seconds(), self._counted_from), self._notes.prior.device_seconds
        return {part: seconds + spent.get(part, 0.0) * self._world.size for part, seconds in earlier.items()}

    def _progress(self) -> AttemptProgress:
        began, saves = self._began, self._notes.saves
        evaluation_failures = collections.Counter(self._notes.prior.evaluation_failures)
        evaluation_failures.subtract(began.evaluation_failures)
        return AttemptProgress(
            time=time.time(),
            start_step=began.step,
            step=self._training.state.step if self._closing_step is None else self._closing_step,
            total_steps=self._training.total_steps,
            seconds=_minus(self._seconds(), began.seconds),
            metrics=self._latest and self._latest | {f"skipped_{why}": count for why, count in self._skipped.items()},
            checkpoint_failures=max(0, saves.failures - began.checkpoint_failures),
            checkpoint_error=saves.error,
            evaluation_failures=dict(evaluation_failures),
            evaluation_errors=self._evaluation_errors,
            network=self._notes.network,
        )


def _minus(totals: Mapping[str, float], earlier: Mapping[str, float]) -> dict[str, float]:
    return {part: seconds - earlier.get(part, 0.0) for part, seconds in totals.items()}
