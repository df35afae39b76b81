"""Telling the outside how training goes: the log, the run's history and progress, trackers and metrics."""

import dataclasses
import json
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.meter import Window
from genk8s_trainers.engine.saver import Saver
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.engine.task import File
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.monitoring.gpu import read_gpu
from genk8s_trainers.monitoring.phase_clock import Clock
from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.monitoring.trackers import Trackers
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Attempt, AttemptProgress, SupersededError
from genk8s_trainers.runs.prior_attempts import PriorAttempts
from genk8s_trainers.secrets import mask
from genk8s_trainers.utils.formatting import duration

log = logging.getLogger(__name__)


class Recorder:
    """Every rank keeps the history, so that any survivor can store it. Normally a thread of rank 0 does."""

    def __init__(
        self,
        training: Training,
        run: Run,
        attempt: Attempt,
        world: World,
        clock: Clock,
        saver: Saver,
        prior: PriorAttempts,
    ) -> None:
        self.flops_per_step = 0.0
        self.has_diverged = False
        self.superseded: SupersededError | None = None
        self._training, self._run, self._attempt, self._world = training, run, attempt, world
        self._clock, self._saver, self._prior = clock, saver, prior
        self._start_step = training.state.step
        self._history = attempt.history_journal()
        self._latest: dict[str, Any] = {}
        self._window: Window | None = None
        self._lr: float | None = None
        self._skipped = training.updaters.skipped()
        self._evaluation_failures = dict.fromkeys(prior.evaluation_failures, 0)
        self._evaluation_errors: dict[str, str] = {}
        self._closed, self._flush_lock = threading.Event(), threading.Lock()
        self._trackers = Trackers(training.config, run, attempt.number) if world.rank == 0 else None
        if world.rank == 0:
            threading.Thread(target=self._keep_flushing, name="record", daemon=True).start()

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
            self._evaluation_failures[kind] += 1
            if self._world.rank == 0:
                log.error("%s", errors[kind])
        self._evaluation_errors = errors

    def store_history(self) -> None:
        """Store it now, and raise if that fails."""
        with self._flush_lock:
            self._history.flush()

    def status(self) -> WorkerStatus:
        training, prior, window = self._training, self._prior, self._window
        spent = self._clock.part_seconds()
        saves = self._saver.stats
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
            evaluation_failures={
                kind: earlier + self._evaluation_failures[kind] for kind, earlier in prior.evaluation_failures.items()
            },
            evaluation_errors=self._evaluation_errors,
            restarts=prior.restarts,
            checkpoint=dataclasses.asdict(saves) | {"failures": prior.checkpoint_failures + saves.failures},
            device_seconds={
                part: earlier + spent.get(part, 0.0) * self._world.size
                for part, earlier in prior.device_seconds.items()
            },
        )

    def close(self, stands_in_for_rank_0: bool = False) -> None:
        self._closed.set()
        if self._world.rank == 0 or stands_in_for_rank_0:
            self._flush()
        if self._trackers:
            self._trackers.close()

    def _add_row(self, values: dict[str, float]) -> None:
        step = self._training.state.step
        storable = {name: value if math.isfinite(value) else None for name, value in values.items()}
        place = {"step": step, "time": time.time(), "attempt": self._attempt.number}
        self._history.append(json.dumps(storable | place))
        self._latest = self._latest | storable | {"step": step}
        if self._trackers:
            self._trackers.scalars(step, values)

    def _keep_flushing(self) -> None:
        while not self._closed.is_set():
            self._flush()
            self._closed.wait(PROGRESS_SECONDS)

    def _flush(self) -> None:
        with self._flush_lock:
            try:
                self._attempt.check_current()
                self._history.flush()
                self._attempt.write_progress(self._progress())
            except SupersededError as error:
                self.superseded = error
            except Genk8sError as error:
                log.warning("The run's record was not updated: %s", error)

    def _progress(self) -> AttemptProgress:
        return AttemptProgress(
            time=time.time(),
            start_step=self._start_step,
            step=self._training.state.step,
            total_steps=self._training.total_steps,
            seconds=self._clock.part_seconds(),
            metrics=self._latest and self._latest | {f"skipped_{why}": count for why, count in self._skipped.items()},
            checkpoint_failures=self._saver.stats.failures,
            checkpoint_error=self._saver.stats.error,
            evaluation_failures=dict(self._evaluation_failures),
            evaluation_errors=self._evaluation_errors,
        )
