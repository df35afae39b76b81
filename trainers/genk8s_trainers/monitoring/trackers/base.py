"""What a tracker has to do, and the bookkeeping that all of them share."""

import dataclasses
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from genk8s_trainers.runs import Run
from genk8s_trainers.store import MissingKeyError, StoreError

log = logging.getLogger(__name__)

FORMAT = 1
FIRST_SEGMENT_SECONDS, LONGEST_SEGMENT_SECONDS = 15.0, 600.0
IMAGES = (".png", ".jpg", ".jpeg", ".gif")
TEXTS = (".txt", ".md", ".json")


@dataclasses.dataclass(frozen=True)
class Context:
    run: Run
    attempt: int
    config: dict[str, Any]
    scratch: Path


class Tracker(ABC):
    """Records in segments: files that are put in the store whole, once, and never changed."""

    name: ClassVar[str]

    def __init__(self, context: Context, run_id: str) -> None:
        self.context = context
        self.run_id = run_id

    def delivered_step(self) -> int:
        """The newest step that a service of the tracker's own has from earlier attempts."""
        return -1

    @abstractmethod
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    @abstractmethod
    def previews(self, step: int, files: Mapping[str, bytes]) -> None: ...

    @abstractmethod
    def end_segment(self, label: str) -> dict[str, bytes] | None:
        """The files, named after `label`, that hold all since the last segment. None if they go elsewhere."""

    def close(self) -> None:  # noqa: B027
        """Deliver whatever does not go through segments."""


class SegmentRecorder:
    """Feeds one tracker, stores its segments, and remembers in the run how far they reach."""

    def __init__(self, kind: type[Tracker], context: Context) -> None:
        self._context = context
        self._store = context.run.store
        self._folder = f"trackers/{kind.name}"
        self._state_key = f"{self._folder}.json"
        # The id is random, not a hash of the URL: a run that is deleted and begun again is another run.
        self._store.create_json(self._state_key, {"format": FORMAT, "id": uuid.uuid4().hex[:16], "step": -1})
        self._state = self._store.read_json(self._state_key) or {}
        self._tracker = kind(context, self._state["id"])
        self._newest_step: int = max(self._state["step"], self._tracker.delivered_step())
        self._unstored: dict[str, bytes] = {}
        self._segments = 0
        self._segment_seconds = FIRST_SEGMENT_SECONDS
        self._segment_began = time.monotonic()

    def catch_up(self) -> None:
        """Record what earlier attempts put in the run's history but not in a segment, because they were killed."""
        run, recorded = self._context.run, self._newest_step
        rows = {row["step"]: row for row in run.stream_history(recorded) if row["attempt"] < self._context.attempt}
        previews = run.previews(step for step in run.preview_steps() if step > recorded)
        for step in sorted({*rows, *previews}):
            if step in rows:
                self.scalars(step, rows[step])
            try:
                self.previews(step, {Path(key).name: self._store.read(key) for key in previews.get(step, ())})
            except MissingKeyError:
                continue

    def scalars(self, step: int, values: Mapping[str, Any]) -> None:
        self._reach(step)
        numbers = {name: value for name, value in values.items() if isinstance(value, int | float)}
        self._tracker.scalars(step, {name: numbers[name] for name in numbers if name not in ("step", "time")})

    def previews(self, step: int, files: Mapping[str, bytes]) -> None:
        if files:
            self._reach(step)
            self._tracker.previews(step, files)

    def close(self) -> None:
        self._unstored |= self._tracker.end_segment(self._next_label()) or {}
        self._tracker.close()
        self._store_segments()

    def _reach(self, step: int) -> None:
        """End a segment only between steps, so that the stored step is whole."""
        if step > self._newest_step and time.monotonic() - self._segment_began > self._segment_seconds:
            if (files := self._tracker.end_segment(self._next_label())) is not None:
                self._unstored |= files
                self._store_segments()
            # A short run shows up soon, and a long one does not make thousands of files a day.
            self._segment_seconds = min(2 * self._segment_seconds, LONGEST_SEGMENT_SECONDS)
            self._segment_began = time.monotonic()
        self._newest_step = max(self._newest_step, step)

    def _next_label(self) -> str:
        self._segments += 1
        return f"{self._context.attempt:06d}-{self._segments:06d}"

    def _store_segments(self) -> None:
        try:
            for name in list(self._unstored):
                self._store.write(f"{self._folder}/{name}", self._unstored[name])
                del self._unstored[name]
            self._store.write_json(self._state_key, self._state | {"step": self._newest_step})
        except StoreError as error:
            log.warning("%s", error)
