"""Saving while training goes on. Every rank calls the same methods at the same steps, except for `rescue`."""

import dataclasses
import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from genk8s_trainers.checkpoints.shards import Groups, Snapshot, plan_shards
from genk8s_trainers.checkpoints.writing import Writer, Written
from genk8s_trainers.engine.schedules import is_due
from genk8s_trainers.engine.state import State
from genk8s_trainers.engine.world import World
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.manifest import SNAPSHOTS, Manifest, checkpoint_folder
from genk8s_trainers.secrets import mask
from genk8s_trainers.store import StoreError

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 2.0
"""How long a save that falls due waits for the one before. After that it is put off, and training goes on."""


@dataclasses.dataclass
class SaveStats:
    step: int | None = None
    time: float | None = None
    size_bytes: int | None = None
    stall_seconds: float | None = None
    duration_seconds: float | None = None
    failures: int = 0
    error: str | None = None


class Saver:
    """There is one copy in memory, so a slow store costs no more memory than a fast one."""

    def __init__(self, writer: Writer, state: State, world: World, restored: Manifest | None) -> None:
        self.stats = SaveStats(restored.step, restored.time, restored.bytes) if restored else SaveStats()
        self._writer, self._state, self._world = writer, state, world
        self._settings = writer.config.checkpoint
        self._upload_world = world.for_another_thread()
        self._snapshots = self._share_of(state.groups)
        self._averages_writer = dataclasses.replace(writer, kind=SNAPSHOTS)
        self._averages = self._share_of(state.averaged) if self._settings.snapshot_every else []
        self._uploader = ThreadPoolExecutor(1, "upload")
        self._upload: Future[None] | None = None
        self._pruning: threading.Thread | None = None
        self._last_begun = time.monotonic()
        self._is_put_off = False
        self._failed_steps: list[int] = []

    @property
    def is_busy(self) -> bool:
        return self._upload is not None and not self._upload.done()

    @property
    def is_overdue(self) -> bool:
        seconds = self._settings.every_seconds
        return bool(seconds and time.monotonic() - self._last_begun >= seconds)

    def wants_to_save(self, any_overdue: bool) -> bool:
        step = self._state.step
        is_regular = any_overdue or self._is_put_off or is_due(step, self._settings.every_steps)
        return is_regular or self._cannot_wait(step)

    def save_or_put_off(self, any_busy: bool) -> None:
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
        for snapshot in self._snapshots + (self._averages if self._keeps_averages(self._state.step) else []):
            snapshot.fill()
        self._last_begun = time.monotonic()
        self.stats.stall_seconds = self._last_begun - begun
        self._upload = self._uploader.submit(self._store, self._state.step, self._state.samples)

    def make_durable(self) -> None:
        """Return only when the present step is stored."""
        self._wait()
        if self.stats.step != self._state.step:
            self.save()
            self._wait()
        if self.stats.step != self._state.step:
            raise StoreError(f"The checkpoint of step {self._state.step} could not be stored. {self.stats.error}")

    def prune_for_good(self) -> None:
        """Leave the run tidy: a pruning that was under way may have missed the last checkpoint."""
        if self._pruning:
            self._pruning.join()
            self._prune()

    def rescue(self) -> bool:
        """Store the whole frozen state without the other ranks, unless one of them does. Says whether this one did."""
        writer, step = self._writer, self._state.step
        if step == (self.stats.step or 0):
            return False
        try:
            Attempt(writer.run.store, writer.attempt).check_current()
            if not writer.run.checkpoints.elect_rescuer(step, writer.attempt, self._world.rank):
                return False
            # Other names, as a save of the same step may have been under way.
            manifest = writer.write_alone(step, self._state.samples, self._state.groups, prefix="rescue-")
        except SupersededError:
            return False
        except Genk8sError as error:
            self._note_failure(step, str(error))
            return False
        self.stats.step, self.stats.time, self.stats.error = step, manifest.time, None
        log.warning("Saved step %d, the last that was finished.", step)
        if self._keeps_averages(step):
            try:
                self._averages_writer.write_alone(step, self._state.samples, self._state.averaged, prefix="rescue-")
            except Genk8sError as error:
                self._note_lost_averages(step, str(error))
        self._prune()
        return True

    def _share_of(self, groups: Groups) -> list[Snapshot]:
        return [Snapshot(shard) for shard in plan_shards(groups, self._world.size) if shard.rank == self._world.rank]

    def _keeps_averages(self, step: int) -> bool:
        return is_due(step, self._settings.snapshot_every)

    def _cannot_wait(self, step: int) -> bool:
        return self._writer.is_milestone(step) or self._keeps_averages(step)

    def _wait(self) -> None:
        if self._upload:
            self._upload.result()

    def _write(self, writer: Writer, files: list[Snapshot], step: int, samples: int) -> dict[str, Any]:
        """A rank whose upload fails still tells the others, so that none is left waiting."""
        own: dict[str, Any]
        try:
            own = dataclasses.asdict(writer.upload(step, files))
        except Exception as error:
            own = {"error": _describe(error)}
        parts = self._upload_world.gather(own)
        failed = next((part for part in parts if "error" in part), None)
        result = failed or self._upload_world.from_first(lambda: _commit(writer, step, samples, parts))
        if result.get("is_superseded"):
            raise SupersededError(result["error"])
        return result

    def _store(self, step: int, samples: int) -> None:
        # The averages go first: once the checkpoint stands, no attempt comes back to this step.
        if self._keeps_averages(step):
            result = self._write(self._averages_writer, self._averages, step, samples)
            if "error" in result:
                self._note_lost_averages(step, result["error"])
        result = self._write(self._writer, self._snapshots, step, samples)
        if "error" in result:
            self._note_failure(step, result["error"])
            return
        duration = time.monotonic() - self._last_begun
        self.stats = dataclasses.replace(
            self.stats, step=step, time=time.time(), size_bytes=result["bytes"], duration_seconds=duration, error=None
        )
        if self._world.rank == 0:
            log.info("Saved step %d in %.1f s.", step, duration)
            if not (self._pruning and self._pruning.is_alive()):
                self._pruning = threading.Thread(target=self._prune, name="prune", daemon=True)
                self._pruning.start()

    def _note_lost_averages(self, step: int, error: str) -> None:
        self.stats.failures += 1
        log.error("SNAPSHOT OF STEP %d FAILED. %s", step, error)

    def _note_failure(self, step: int, error: str) -> None:
        self.stats.failures += 1
        self.stats.error = error
        self._failed_steps.append(step)
        newest = "There is none yet" if self.stats.step is None else f"The newest is of step {self.stats.step}"
        log.error("CHECKPOINT OF STEP %d FAILED. %s %s.", step, error, newest)

    def _prune(self) -> None:
        run = self._writer.run
        try:
            run.checkpoints.prune(self._settings.keep_last)
            if self._settings.snapshot_every:
                # Every committed one is a milestone, so only unfinished ones go.
                run.snapshots.prune(1)
            # The store may have refused to abort these too when they failed.
            while self._failed_steps and self._failed_steps[0] < (self.stats.step or 0):
                run.store.abort_uploads(checkpoint_folder(self._failed_steps[0], self._writer.attempt))
                del self._failed_steps[0]
        except Genk8sError as error:
            log.warning("Old checkpoints were not pruned: %s", error)


def _commit(writer: Writer, step: int, samples: int, parts: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"bytes": writer.commit(step, samples, (Written(**part) for part in parts)).bytes}
    except Exception as error:
        return {"error": _describe(error), "is_superseded": isinstance(error, SupersededError)}


def _describe(error: Exception) -> str:
    return mask(str(error) if isinstance(error, Genk8sError) else f"{type(error).__name__}: {error}.")
