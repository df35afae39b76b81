"""Saving checkpoints while training goes on.

A save copies this rank's share of the state into staging buffers, and a thread uploads them. Rank 0 commits the
checkpoint once every rank has reported. So every rank must call the same methods at the same steps. The exception is
`emergency_save`, which one rank does alone after the group has broken.
"""

import dataclasses
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from genk8s_trainers.checkpoints.save import Position, Writer, Written
from genk8s_trainers.checkpoints.shards import Groups, StagingBuffer, plan_shards
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.state import State
from genk8s_trainers.errors import Genk8sError, describe_error
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.claiming import STORE_PATIENCE_SECONDS
from genk8s_trainers.runs.manifest import SNAPSHOTS, Manifest, checkpoint_folder
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import StoreAccessError, StoreError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2.0
"""How long a save that falls due waits for the one before. After that it is put off, and training goes on."""
FIRST_SAVE_SECONDS = 60.0
"""A job that has stored nothing yet saves this soon, to find out whether it can."""
_FEWEST_FAILURES = 3
_LONGEST_UNSAVED_SECONDS = 4 * 3600.0
_LONGEST_PAUSE_SECONDS = 15.0


class CannotSaveError(StoreError):
    """Saves have failed for so long that more training, or another attempt, would only be lost too."""


@dataclasses.dataclass
class SaveStats:
    step: int | None = None
    time: float | None = None
    size_bytes: int | None = None
    stall_seconds: float | None = None
    duration_seconds: float | None = None
    failures: int = 0
    error: str | None = None
    is_waiting: bool = False
    """Whether training has ended, and its last step is kept in memory until the store takes it."""


class Saver:
    """It reuses one set of staging buffers, so a slow store delays saves but never costs more memory."""

    def __init__(
        self, writer: Writer, state: State, world: World, restored: Manifest | None, job_has_saved: bool = False
    ) -> None:
        self.stats = SaveStats(restored.step, restored.time, restored.bytes) if restored else SaveStats()
        self._writer, self._state, self._world = writer, state, world
        self._settings = writer.config.checkpoint
        # The upload thread needs a process group of its own, because its collectives interleave with those of the loop.
        self._upload_world = world.for_another_thread()
        self._snapshot_writer = dataclasses.replace(writer, kind=SNAPSHOTS)
        self._buffers = self._share_of(state.groups, [])
        self._snapshot_buffers = self._share_of(state.averaged, []) if self._settings.snapshot_every else []
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._upload: Future[None] | None = None
        self._pruning: threading.Thread | None = None
        self._last_begun = time.monotonic()
        self._is_put_off = False
        self._job_has_saved = job_has_saved
        self._failed_steps: list[int] = []
        # These describe the failures since the last save that worked.
        self._failure_times: list[float] = []
        self._is_refused = False

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def is_overdue(self) -> bool:
        seconds = self._settings.every_seconds or math.inf
        if not self._job_has_saved and not self.is_busy:
            seconds = min(seconds, FIRST_SAVE_SECONDS)
        return time.monotonic() - self._last_begun >= seconds

    @property
    def is_hopeless(self) -> bool:
        """A store that has taken a checkpoint from this job is trusted for much longer than one that never has."""
        if self._job_has_saved:
            return self._has_failed_for(_LONGEST_UNSAVED_SECONDS)
        return self._is_refused or self._has_failed_for(min(60 * self._settings.retry_seconds, STORE_PATIENCE_SECONDS))

    def cannot_save(self) -> CannotSaveError:
        return CannotSaveError(
            f"The checkpoint of step {self._state.step} could not be stored, so the job stops. {self.stats.error}"
        )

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
        begun = time.monotonic()
        self._wait()
        self._state.follow_changes(self._world)
        self._buffers = filled = self._share_of(self._state.groups, self._buffers)
        if self._is_snapshot_step(self._state.step):
            self._snapshot_buffers = self._share_of(self._state.averaged, self._snapshot_buffers)
            filled = filled + self._snapshot_buffers
        for buffer in filled:
            buffer.fill()
        position = self._position()
        self._last_begun = time.monotonic()
        self.stats.stall_seconds = self._last_begun - begun
        self._upload = self._uploader.submit(self._store, position)

    def make_durable(self) -> None:
        """Return only when the present step is stored. Memory has the only copy, so a failing store is waited for."""
        self._wait()
        tries = self._tries()
        while self.stats.step != self._state.step:
            if any(self._world.any(not next(tries, False))):
                raise self.cannot_save()
            self.save()
            self._wait()
        self.stats.is_waiting = False

    def final_prune(self) -> None:
        """Prune once more at the end, because a pruning that was under way may not have seen the last checkpoint."""
        if self._pruning:
            self._pruning.join()
            self._prune()

    def emergency_save(self, may_wait: bool = True) -> bool:
        """Store the whole state without the other ranks, and say whether this rank did.

        Every survivor holds the same state, so they elect one writer through the store. Call `State.freeze` first.
        """
        writer, position, step = self._writer, self._position(), self._state.step
        if step == (self.stats.step or 0):
            return False
        for _ in self._tries() if may_wait else [True]:
            try:
                Attempt(writer.run.store, writer.attempt).check_current()
                if not writer.run.checkpoints.elect_emergency_saver(step, writer.attempt, self._world.rank):
                    return False
                # The files get other names, because a save of the same step may have been under way.
                manifest = writer.write_alone(position, self._state.groups, prefix="rescue-")
                break
            except SupersededError:
                return False
            except Genk8sError as error:
                self._note_failure(step, _failure(error))
        else:
            return False
        self._note_success(step, manifest.bytes)
        log.warning("Saved step %d, the last that was finished.", step)
        if self._is_snapshot_step(step):
            try:
                self._snapshot_writer.write_alone(position, self._state.averaged, prefix="rescue-")
            except Genk8sError as error:
                self._note_failed_snapshot(step, str(error))
        self._prune()
        return True

    def _tries(self) -> Iterator[bool]:
        """Yield for each try to save: the first at once, and more after growing pauses until saving is hopeless."""
        yield True
        pause, deadline = 0.25, time.monotonic() + STORE_PATIENCE_SECONDS
        while not self.is_hopeless and time.monotonic() < deadline:
            self.stats.is_waiting = True
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
            yield True

    def _has_failed_for(self, seconds: float) -> bool:
        times = self._failure_times
        return len(times) >= _FEWEST_FAILURES and times[-1] - times[0] >= seconds

    def _position(self) -> Position:
        return dataclasses.replace(self._state.position(), is_first=self.stats.step is None)

    def _share_of(self, groups: Groups, earlier: list[StagingBuffer]) -> list[StagingBuffer]:
        """A buffer for each of this rank's files. New ones are made only if the state has changed its shape."""
        buffers, reusable = [], {buffer.layout: buffer for buffer in earlier}
        for shard in plan_shards(groups, self._world.size):
            if shard.rank == self._world.rank:
                buffers.append(reusable.get(shard.layout) or StagingBuffer(shard))
                buffers[-1].shard = shard
        return buffers

    def _is_snapshot_step(self, step: int) -> bool:
        return is_due(step, self._settings.snapshot_every)

    def _cannot_wait(self, step: int) -> bool:
        return self._writer.is_milestone(step) or self._is_snapshot_step(step)

    def _wait(self) -> None:
        if self._upload:
            self._upload.result()

    def _write(self, writer: Writer, files: list[StagingBuffer], position: Position) -> dict[str, Any]:
        """A rank whose upload fails still tells the others, so that none is left waiting."""
        own: dict[str, Any]
        try:
            own = dataclasses.asdict(writer.upload(position.step, files))
        except Exception as error:
            own = _failure(error)
        parts = self._upload_world.gather(own)
        failed = next((part for part in parts if "error" in part), None)
        result = failed or self._upload_world.from_rank_0(lambda: _commit(writer, position, parts))
        if result.get("is_superseded"):
            raise SupersededError(result["error"])
        return result

    def _store(self, position: Position) -> None:
        step = position.step
        # The snapshot is stored first. Once the checkpoint is committed, no attempt returns to this step to make up for
        # it.
        if self._is_snapshot_step(step):
            result = self._write(self._snapshot_writer, self._snapshot_buffers, position)
            if "error" in result:
                self._note_failed_snapshot(step, result["error"])
        result = self._write(self._writer, self._buffers, position)
        if "error" in result:
            self._note_failure(step, result)
            return
        self.stats.duration_seconds = time.monotonic() - self._last_begun
        self._note_success(step, result["bytes"])
        if self._world.rank == 0:
            log.info("Saved step %d in %.1f s.", step, self.stats.duration_seconds)
            if not (self._pruning and self._pruning.is_alive()):
                self._pruning = threading.Thread(target=self._prune, name="prune", daemon=True)
                self._pruning.start()

    def _note_success(self, step: int, size_bytes: int) -> None:
        self._job_has_saved, self._failure_times, self._is_refused = True, [], False
        self.stats = dataclasses.replace(self.stats, step=step, time=time.time(), size_bytes=size_bytes, error=None)

    def _note_failed_snapshot(self, step: int, error: str) -> None:
        self.stats.failures += 1
        log.error("SNAPSHOT OF STEP %d FAILED. %s", step, error)

    def _note_failure(self, step: int, failure: dict[str, Any]) -> None:
        self.stats.failures += 1
        self.stats.error, self._is_refused = failure["error"], failure["is_refused"]
        self._failed_steps.append(step)
        self._failure_times.append(time.monotonic())
        newest = "There is none yet" if self.stats.step is None else f"The newest is of step {self.stats.step}"
        log.error("CHECKPOINT OF STEP %d FAILED. %s %s.", step, self.stats.error, newest)

    def _prune(self) -> None:
        run = self._writer.run
        try:
            run.checkpoints.prune(self._settings.keep_last, self._settings.keep_trail)
            if self._settings.snapshot_every:
                # Committed snapshots are kept for good, so this removes only unfinished ones.
                run.snapshots.prune(1)
            # A failed save may have left multipart uploads, if the store also refused to abort them at the time.
            while self._failed_steps and self._failed_steps[0] <= (self.stats.step or 0):
                run.store.abort_uploads(checkpoint_folder(self._failed_steps[0], self._writer.attempt))
                del self._failed_steps[0]
        except Genk8sError as error:
            log.warning("Old checkpoints were not pruned: %s", error)


def _commit(writer: Writer, position: Position, parts: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"bytes": writer.commit(position, (Written(**part) for part in parts)).bytes}
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> dict[str, Any]:
    """An error in the form in which it crosses to the other ranks."""
    return {
        "error": mask(describe_error(error)),
        "is_superseded": isinstance(error, SupersededError),
        "is_refused": isinstance(error, StoreAccessError),
    }
