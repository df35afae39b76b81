"""How readers tell the fetcher what they will need, through files in the cache.

A plan is written as `ID.new`. The fetcher renames it to `ID.taken`, and to `ID.plan` once it has made room for all that
fits. The reader holds a lock on `ID.lock`, so a plan ends with its process, however that ends.
"""

import contextlib
import dataclasses
import fcntl
import json
import os
import uuid
import weakref
from pathlib import Path
from typing import IO

from genk8s_trainers.data.format import DataShard

NEW, TAKEN, SETTLED, LOCK = ".new", ".taken", ".plan", ".lock"
COMING = ".part"
"""Ends the name of a piece for which the fetcher has made room, until it is whole."""


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive records of a shard. In the cache they have the form of a shard of their own."""

    shard: DataShard
    first: int
    count: int

    @property
    def is_whole(self) -> bool:
        return self.count == self.shard.count

    @property
    def name(self) -> str:
        return self.shard.digest + ("" if self.is_whole else f"-{self.first}-{self.count}") + ".bin"


@dataclasses.dataclass
class Plan:
    limit: int
    """The most bytes that the cache may hold."""
    pieces: list[Piece]
    """In the order in which they are needed."""
    is_held_out: bool
    needed: int | None = None
    """How many of the pieces are in use now. None if they are all read at random, and no reader waits for them."""

    def to_json(self) -> str:
        pieces = [[vars(piece.shard), piece.first, piece.count] for piece in self.pieces]
        return json.dumps(vars(self) | {"pieces": pieces})

    @classmethod
    def read(cls, path: Path) -> "Plan | None":
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, KeyError):
            fields = json.loads(path.read_bytes())
            pieces = [Piece(DataShard(**shard), first, count) for shard, first, count in fields["pieces"]]
            return cls(**fields | {"pieces": pieces})
        return None


class PlanFile:
    """One reader's plan. Its name begins with the data set's `source`."""

    def __init__(self, folder: Path, source: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{source}-{uuid.uuid4().hex}"
        lock = self._path.with_suffix(LOCK).open("w")
        fcntl.flock(lock, fcntl.LOCK_EX)
        weakref.finalize(self, lock.close)

    def write(self, plan: Plan) -> None:
        draft = self._path.with_suffix(f".{os.getpid()}")
        draft.write_text(plan.to_json())
        draft.replace(self._path.with_suffix(NEW))

    @property
    def is_pending(self) -> bool:
        # The fetcher renames in this order, so one of the two is seen.
        return any(self._path.with_suffix(suffix).exists() for suffix in (NEW, TAKEN))


def try_lock(path: Path) -> IO[str] | None:
    """The open file, which holds the lock until it is closed, or None if another has the lock."""
    file = path.open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def plans_folder(cache: Path) -> Path:
    return cache / "plans"
