"""Telling, from outside a script, when its output folder is between two saves. It uses no clock and no disk."""

import collections
import dataclasses
import posixpath
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from genk8s_trainers.launcher.script.file_kinds import is_log, is_weights, without_numbers
from genk8s_trainers.runs.output import folders_of

LOOK_SECONDS = 0.1
LONG_OPEN, PATIENCE = 10, 100
"""In units of the settling time: when an open file counts as a log, and when a script has been waited for enough."""
_STEP = re.compile(r"(step|epoch|iter)s?[-_=]?\d+", re.IGNORECASE)
_COUNTER = re.compile(r"(ckpt|checkpoint|model|snapshot)[-_=]?\d+(?!\d|-of-)", re.IGNORECASE)


class Stamp(NamedTuple):
    """What changes whenever a file does."""

    size: int
    modified: int
    inode: int
    link: str | None = None


@dataclasses.dataclass
class Rest:
    """A stretch of wall time in which a node's folder held one finished state. It grows while that lasts."""

    since: float
    until: float


@dataclasses.dataclass
class Look:
    """The folder at one moment of a rest."""

    stamps: Mapping[str, Stamp]
    unfinished: set[str]
    """Files that are open or were cut off. What the run has of them stays."""
    incidental: set[str]
    """Files that are no part of a save, such as logs."""
    rest: Rest
    is_confirmed: bool | None = None
    """Whether the script was still well a moment later. A file that a dying process has closed looks whole."""
    emptied: dict[str, int] = dataclasses.field(default_factory=dict)
    """The folders that the script has deleted in this attempt, each with a time in nanoseconds before it did."""


class Watcher:
    def __init__(self, settle_seconds: float, stamps: Mapping[str, Stamp], now: float) -> None:
        self.rest: Rest | None = Rest(now, now)
        self.latest = Look(stamps, set(), set(), self.rest, is_confirmed=True)
        self.is_quiet = True
        """Whether no save is under way."""
        self.appended_to: set[str] = set()
        """The files that have been open for appending, or for as long as only a log is."""
        self.emptied: dict[str, int] = {}
        self._rested_at = self._looked_at = now
        self._settle, self.stamps = settle_seconds, stamps
        self._opened: dict[str, float] = {}
        self._changed: dict[str, float] = {}
        self._closed_sizes: dict[str, int] = {}
        self._saves: dict[str, collections.deque[float]] = {}
        self._incidental: set[str] = set()

    def look(self, now: float, stamps: Mapping[str, Stamp], writing: Mapping[str, bool], is_sound: bool) -> None:
        """`writing` has the open files, each with whether it is appended to. `is_sound` is false once a rank broke."""
        if self.latest.is_confirmed is None:
            self.latest.is_confirmed = is_sound
            if not is_sound and self.latest.rest.since == self.latest.rest.until:
                self.rest = None
        changed = {path for path, _ in stamps.items() ^ self.stamps.items()} | (writing.keys() ^ self._opened.keys())
        is_impatient = now - self._rested_at > PATIENCE * self._settle
        if removed := self.stamps.keys() - stamps.keys():
            self._note_deletions(removed, stamps)
        self._looked_at = now
        self.stamps, self._opened = stamps, {path: self._opened.get(path, now) for path in writing}
        for path in changed & stamps.keys():
            self._changed[path] = now
            if path not in writing:
                self._note_save(path, stamps[path].size, now, is_impatient)
        self._changed = {p: at for p, at in self._changed.items() if p in stamps and now - at < self._settle}

        for path in (changed & stamps.keys()) | writing.keys():
            is_long_open = path in writing and (writing[path] or now - self._opened[path] > LONG_OPEN * self._settle)
            if is_long_open:
                self.appended_to.add(path)
            if is_log(path) or (not is_weights(path) and (is_long_open or self._pause(path) == 0)):
                self._incidental.add(path)
            else:
                self._incidental.discard(path)
        recent = {path for path, at in self._changed.items() if now - at < self._pause(path)}
        self.is_quiet = not (recent | writing.keys()) - self._incidental
        if not self.is_quiet or changed - self._incidental:
            self.rest = None
        if self.is_quiet and is_sound:
            self.rest = self.rest or Rest(now, now)
            self.rest.until = self._rested_at = now
            self.latest = Look(stamps, set(writing), set(self._incidental), self.rest, emptied=self.emptied)
        self._incidental &= stamps.keys() | writing.keys()
        self.appended_to &= stamps.keys()

    def is_incidental(self, path: str) -> bool:
        return path in self._incidental or is_log(path)

    def _note_deletions(self, removed: Iterable[str], left: Iterable[str]) -> None:
        """A checkpoint may come and go between two uploads, and the other nodes' shares must go with it."""
        present, rested = _folders(left), _folders(self.latest.stamps)
        series = set(map(without_numbers, present))
        # Any other folder may be a temporary one that was renamed, and the other nodes' shares are then still needed.
        gone = (each for each in _folders(removed) - present if each in rested or without_numbers(each) in series)
        # Another node may write the folder anew at once, and its clock may be a little behind.
        self.emptied = self.emptied | dict.fromkeys(gone, int((self._looked_at - LOOK_SECONDS) * 1e9))

    def _note_save(self, path: str, size: int, now: float, is_impatient: bool) -> None:
        # Weights that grow are being written in pieces, and files that differ by a number may be shards of one save.
        is_growing = is_weights(path) and size > self._closed_sizes.get(path, size)
        self._closed_sizes[path] = size
        if is_impatient or not is_growing:
            saves = self._saves.setdefault(without_numbers(path) if is_impatient else _series(path), _three())
            if now not in saves:
                saves.append(now)

    def _pause(self, path: str) -> float:
        """How long after this file the save is over. A script that saves often is never still for the settling time."""
        pauses = [self._settle]
        for series in (_series(path), without_numbers(path)):
            if (saves := self._saves.get(series)) and len(saves) == 3:
                first, second, third = saves
                pauses.append(max(second - first, third - second) / 3)
        return min(pauses) if min(pauses) >= LOOK_SECONDS else 0.0


def _folders(paths: Iterable[str]) -> set[str]:
    return {folder for path in paths for folder in folders_of(path)}


def _three() -> collections.deque[float]:
    return collections.deque(maxlen=3)


def _series(path: str) -> str:
    """A name that the same file has in every save."""
    folder, name = posixpath.split(path)
    name = _STEP.sub(r"\1#", name)
    # Within a numbered folder, files such as model_1 and model_2 belong to one save.
    if not re.search(r"\d", folder):
        name = _COUNTER.sub(r"\1#", name)
    elif not re.search("rank|shard|node", folder):
        folder = without_numbers(folder)
    return posixpath.join(folder, name)
