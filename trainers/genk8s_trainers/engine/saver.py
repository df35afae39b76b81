"""Saving checkpoints while training goes on.

A save copies this rank's share of the state into staging buffers, and a thread uploads them. Rank 0 commits the
checkpoint once every rank has reported. So every rank must call the same methods at the same steps.
"""

import contextlib
import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from genk8s_trainers.checkpoints.save import Position, Writer
from genk8s_trainers.checkpoints.shards import StagingBuffer
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.save_stats import SaveStats, failure_of
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.staging import Staging, write_together
from genk8s_trainers.engine.state import State
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import number_when_claimed
from genk8s_trainers.runs.manifest import SNAPSHOTS, checkpoint_folder
from genk8s_trainers.store import StoreError
from genk8s_trainers.utils.threads import in_thread

log = logging.getLogger(__name__)

CHECKPOINT, MILESTONE, SNAPSHOT = "checkpoint", "milestone", "snapshot"
_PATIENCE_SECONDS = 2.0
"""How long a save that falls due waits for the one before. After that it is put off, and training goes on."""


class CannotSaveError(StoreError):
    """Saves have failed for so long that more training, or another attempt, would only be lost too."""


class Saver:
    """One attempt's. It reuses its staging buffers, so a slow store delays saves but never costs more memory."""

    def __init__(self, writer: Writer, state: State, world: World, stats: SaveStats, attempt: Future[int]) -> None:
        self.stats = stats
        self.check_state: Callable[[], None] = lambda: None
        """Called by all ranks before each save. It raises if the state must not be stored."""
        self._writer, self._state, self._world, self._attempt = writer, state, world, attempt
        self._settings = writer.config.checkpoint
        # The upload thread needs a process group of its own, because its collectives interleave with those of the loop.
        self._upload_world = world.for_another_thread()
        self._buffers: list[StagingBuffer] = []
        self._snapshot_buffers: list[StagingBuffer] = []
        self._upload: Future[None] | None = None
        self._pruning: threading.Thread | None = None
        self._last_begun = time.monotonic() - max(0.0, time.time() - stats.begun)
        self._is_put_off = bool(stats.unfinished)
        self._has_much_to_lose = False
        self._failed_steps: list[int] = []

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self._last_begun >= self.stats.interval(self._settings, self.is_busy)

    @property
    def is_hopeless(self) -> bool:
        return self.stats.is_hopeless(self._settings)

    def cannot_save(self) -> CannotSaveError:
        return CannotSaveError(
            f"The checkpoint of step {self._state.step} could not be stored, so the job stops. {self.stats.error}"
        )

    def catch_up(self) -> None:
        """Make the save of the present step, if one is due and the attempt before did not get to it."""
        step = self._state.step
        if step != (self.stats.step or 0) and (self._cannot_wait(step) or is_due(step, self._settings.every_steps)):
            self.save()

    def wants_to_save(self, any_overdue: bool) -> bool:
        step = self._state.step
        is_regular = any_overdue or self._is_put_off or is_due(step, self._settings.every_steps)
        return is_regular or self._cannot_wait(step)

    def save_or_put_off(self, any_busy: bool) -> None:
        # A milestone waits for the upload under way. Any other save waits briefly, once, and is then tried after each
        # step.
        if self._cannot_wait(self._state.step):
            any_busy = False
        elif any_busy and not self._is_put_off and self._upload:
            wait([self._upload], _PATIENCE_SECONDS)
            (any_busy,) = self._world.any(self.is_busy)
        self._is_put_off = any_busy
        if not any_busy:
            self.save()

    def save(self) -> None:
        """Wait for the save before, copy this rank's share of the state, and let a thread store it."""
        begun, state = time.monotonic(), self._state
        self._wait()
        self.check_state()
        state.follow_changes(self._world)
        position, kinds = next_save(self._writer, state, self.stats, self._world.rank == 0)
        files, snapshot = Staging(state.layout, state.groups, self._world, self._buffers), None
        if SNAPSHOT in kinds:
            snapshot = Staging(state.layout, state.averaged, self._world, self._snapshot_buffers)
            self._snapshot_buffers = snapshot.buffers
        self._buffers, copying = files.buffers, time.monotonic()
        filled = files.fill(), snapshot.fill() if snapshot else None
        self._last_begun, self._is_put_off, self._has_much_to_lose = time.monotonic(), False, kinds != [CHECKPOINT]
        self.stats.begun, self.stats.stall_seconds, self.stats.unfinished = time.time(), self._last_begun - begun, kinds
        self._upload = in_thread(functools.partial(self._store, position, *filled, copying))

    def finish_milestone(self) -> None:
        """Wait for an upload that no later save could replace. The next attempt would fence it off."""
        if self._has_much_to_lose:
            self._wait()

    def make_durable(self) -> None:
        """Return only when the present step is stored. Memory has the only copy, so a failing store is waited for."""
        self._wait()
        tries = self.stats.tries(self._settings, self._world.pause)
        while self.stats.step != self._state.step:
            if any(self._world.any(not next(tries, False))):
                raise self.cannot_save()
            self.save()
            self._wait()

    def store_with(self, write_note: Callable[[int], None]) -> None:
        """Return only when the present step is stored, and rank 0 has called `write_note` with the attempt's number."""

        def write() -> dict[str, Any]:
            try:
                write_note(number_when_claimed(self._attempt, self._settings.retry_seconds))
            except Genk8sError as error:
                return failure_of(error)
            return {}

        self.make_durable()
        stats, world = self.stats, self._world
        tries = stats.tries(self._settings, world.pause)
        while failure := world.from_rank_0(lambda: world.result(in_thread(write))):
            stats.note_failure(self._state.step, failure)
            if any(world.any(not next(tries, False))):
                raise self.cannot_save()
        stats.error, stats.failures_in_a_row, stats.is_waiting = None, 0, False

    def final_prune(self) -> None:
        """Prune once more at the end, because a pruning that was under way may not have seen the last checkpoint."""
        if self._pruning:
            self._pruning.join()
        if self._pruning or (self._world.rank == 0 and self._settings.best_score and self._attempt.done()):
            self._prune()

    def release(self) -> None:
        """Let go of the staging buffers. An upload that is under way keeps those that it needs."""
        self._buffers, self._snapshot_buffers = [], []

    def _cannot_wait(self, step: int) -> bool:
        return self._writer.is_milestone(step) or is_due(step, self._settings.snapshot_every)

    def _wait(self) -> None:
        if self._upload:
            self._world.result(self._upload)

    def _write(self, writer: Writer, files: list[StagingBuffer], position: Position) -> dict[str, Any]:
        def claimed() -> Writer:
            return dataclasses.replace(writer, attempt=number_when_claimed(self._attempt, self._settings.retry_seconds))

        return write_together(claimed, files, position, self._upload_world, self._world.check)

    def _store(
        self, position: Position, files: list[StagingBuffer], snapshot: list[StagingBuffer] | None, copying: float
    ) -> None:
        step, stats = position.step, self.stats
        for buffer in files:
            buffer.wait_until_filled()
        stats.copy_seconds = time.monotonic() - copying
        # The snapshot is stored first. Once the checkpoint is committed, no attempt returns to this step to make up for
        # it.
        if snapshot is not None:
            result = self._write(dataclasses.replace(self._writer, kind=SNAPSHOTS), snapshot, position)
            if "error" in result:
                stats.note_failed_snapshot(step, result["error"])
        result = self._write(self._writer, files, position)
        stats.unfinished = []
        if "error" in result:
            stats.note_failure(step, result)
            self._failed_steps.append(step)
            return
        stats.duration_seconds = time.monotonic() - self._last_begun
        stats.note_success(step, result["bytes"])
        if self._world.rank == 0:
            log.info("Saved step %d in %.1f s.", step, stats.duration_seconds)
            if not (self._pruning and self._pruning.is_alive()):
                self._pruning = threading.Thread(target=self._prune, name="prune", daemon=True)
                self._pruning.start()

    def _prune(self) -> None:
        prune(self._writer)
        # A failed save may have left multipart uploads, if the store also refused to abort them at the time.
        with contextlib.suppress(Genk8sError):
            while self._failed_steps and self._failed_steps[0] <= (self.stats.step or 0):
                self._writer.run.store.abort_uploads(checkpoint_folder(self._failed_steps[0], self._attempt.result()))
                del self._failed_steps[0]


def next_save(writer: Writer, state: State, stats: SaveStats, may_log: bool) -> tuple[Position, list[str]]:
    """The position and the kinds of a save of the present step."""
    step, kinds = state.step, [CHECKPOINT]
    due = {MILESTONE: writer.is_milestone(step), SNAPSHOT: is_due(step, writer.config.checkpoint.snapshot_every)}
    for kind, is_due_now in due.items():
        if is_due_now or kind in stats.unfinished:
            kinds.append(kind)
        if may_log and not is_due_now and kind in stats.unfinished:
            log.warning("The group broke during the upload of a %s, so step %d is kept in its place.", kind, step)
    return dataclasses.replace(state.position(), is_first=stats.step is None, keep=MILESTONE in kinds), kinds


def prune(writer: Writer) -> None:
    run, settings = writer.run, writer.config.checkpoint
    try:
        run.checkpoints.prune(settings.keep_last, settings.keep_trail)
        if settings.snapshot_every:
            # Committed snapshots are kept for good, so this removes only unfinished ones.
            run.snapshots.prune(1)
    except Genk8sError as error:
        log.warning("Old checkpoints were not pruned: %s", error)
