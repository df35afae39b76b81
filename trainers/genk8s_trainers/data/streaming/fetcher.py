"""The process that keeps a node's cache filled with what the readers of one data set will need next."""

import collections
import contextlib
import fcntl
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash
from numpy.typing import NDArray

from genk8s_trainers.data.format import OFFSET, DataShard
from genk8s_trainers.data.shard_store import ShardStore
from genk8s_trainers.data.streaming.plans import COMING, LOCK, NEW, SETTLED, TAKEN, Piece, Plan, plans_folder, try_lock
from genk8s_trainers.data.streaming.space import Space
from genk8s_trainers.errors import Genk8sError

log = logging.getLogger(__name__)

_PARALLEL_REQUESTS = 8
_REQUEST_BYTES = 40 * 2**20
_INDEXED_RECORDS = 2**24
_HELD_OUT_SHARE = 8
"""While blocks are streamed, held-out shards get one part in this many of the cache."""
_POLL_SECONDS, _SCAN_SECONDS, _IDLE_SECONDS, _FAILED_SECONDS = 0.01, 5.0, 60.0, 30.0


class Fetcher:
    def __init__(self, url: str, source: str, folder: Path) -> None:
        self._store, self._source, self._folder, self._space = ShardStore(url), source, folder, Space(folder)
        self._plans_folder = plans_folder(folder)
        self._plans: dict[str, Plan] = {}
        self._indexes: dict[DataShard, Future[NDArray[Any]]] = {}
        self._downloads: dict[str, Future[None]] = {}
        self._failed: dict[str, float] = {}
        # Indexes have threads of their own, so that they do not queue behind the pieces.
        self._index_pool, self._pool = ThreadPoolExecutor(_PARALLEL_REQUESTS), ThreadPoolExecutor(_PARALLEL_REQUESTS)
        self._has_warned = False
        self._is_blocked = False
        """Whether downloads that are no longer wanted hold room that is needed."""

    def run(self, parent: int) -> None:
        """Work until the process `parent` ends, or there is nothing more to do. The caller holds the lock."""
        self._scan()
        busy, scanned = time.monotonic(), 0.0
        while os.getppid() == parent and time.monotonic() - busy < _IDLE_SECONDS:
            has_ended = self._collect()
            names = os.listdir(self._plans_folder)  # noqa: PTH208 (a Path for each name is slow in this loop)
            new = [self._plans_folder / name for name in names if name.endswith(NEW) and name.startswith(self._source)]
            taken = [path.replace(path.with_suffix(TAKEN)) for path in new]
            is_due = time.monotonic() - scanned > _SCAN_SECONDS
            if is_due:
                scanned = time.monotonic()
            if taken or is_due or (has_ended and self._is_blocked):
                self._serve(taken, is_due)
            if taken or self._downloads:
                busy = time.monotonic()
            elif all(plan.needed is None for plan in self._plans.values()):
                return
            time.sleep(_POLL_SECONDS)

    def abandon(self) -> None:
        for name in self._downloads:
            (self._folder / (name + COMING)).unlink(missing_ok=True)

    def _scan(self) -> None:
        """Count the cache anew, and remove the unfinished pieces that a killed fetcher has left."""
        coming = self._space.scan() - self._downloads.keys()
        others = [path for path in self._plans_folder.glob("*.fetcher") if path.stem != self._source]
        if coming and not any(map(_is_locked, others)):
            for name in coming:
                self._space.remove(name)

    def _collect(self) -> bool:
        """Note the downloads that have ended. Readers report any trouble with the store themselves."""
        ended = [name for name, download in self._downloads.items() if download.done()]
        for name in ended:
            if self._downloads.pop(name).exception():
                self._failed[name] = time.monotonic() + _FAILED_SECONDS
                self._space.remove(name)
        return bool(ended)

    def _serve(self, taken: list[Path], is_scan_due: bool) -> None:
        self._is_blocked = False
        with (self._plans_folder / "room").open("a") as lock:
            # The fetchers of two data sets must not both take the same room.
            fcntl.flock(lock, fcntl.LOCK_EX)
            others = self._read_plans(taken)
            if is_scan_due or others:
                self._scan()
            if self._plans:
                self._fill(others)
        for path in self._plans_folder.glob(f"{self._source}-*{TAKEN}"):
            path.replace(path.with_suffix(SETTLED))

    def _read_plans(self, taken: list[Path]) -> dict[str, list[Plan]]:
        """Bring this data set's plans up to date, and return those of other data sets."""
        others = collections.defaultdict(list)
        for lock in self._plans_folder.glob(f"*{LOCK}"):
            is_own, known = lock.name.startswith(self._source), self._plans.get(lock.stem)
            if not is_own or not known or lock.with_suffix(TAKEN) in taken:
                found = (Plan.read(lock.with_suffix(suffix)) for suffix in (NEW, TAKEN, SETTLED)[is_own:])
                known = next(filter(None, found), None)
            if known is None:
                continue
            if is_own:
                self._plans[lock.stem] = known
            if not _is_locked(lock):
                for path in self._plans_folder.glob(f"{lock.stem}.*"):
                    path.unlink(missing_ok=True)
                # Whole shards are still fetched, as they serve the next reader too.
                if known.needed is not None:
                    self._plans.pop(lock.stem, None)
            elif not is_own:
                others[lock.stem.partition("-")[0]].append(known)
        return others

    def _fill(self, others: dict[str, list[Plan]]) -> None:
        """Keep or fetch the wanted pieces in order, for as far as the room goes."""
        space, limit = self._space, max(plan.limit for plan in self._plans.values())
        total = space.room(limit, sum(space.sizes.get(name, 0) for name in self._downloads))
        wanted = _merged(self._plans.values(), total)
        theirs = {name: piece for plans in others.values() for name, piece in _merged(plans, total).items()}
        taken = sum(space.sizes.get(name, 0) for name in theirs.keys() - wanted.keys())
        # Other data sets keep what they are using, unless that leaves this one less than an even share.
        room = max(total - taken, total // (1 + len(others)))
        victims = space.victims([theirs, wanted] if room > total - taken else [wanted, theirs])
        self._request_indexes(piece for name, piece in wanted.items() if name not in space.sizes)
        kept = set[str]()

        def make_room(size: int) -> bool:
            while space.used + size > total:
                if (name := next(victims, None)) is None:
                    return False
                if name not in kept and (name not in self._downloads or self._downloads[name].cancel()):
                    self._downloads.pop(name, None)
                    space.remove(name)
            return True

        for name, piece in wanted.items():
            if (size := space.sizes.get(name) or self._size(piece)) is None:
                continue
            if (room := room - size) < 0:
                self._warn_if_needed(piece, total)
                break
            if name not in space.sizes:
                if not make_room(size):
                    self._is_blocked = True
                    break
                space.reserve(name, size)
                index = None if piece.is_whole else self._index(piece.shard).result()
                self._downloads[name] = self._pool.submit(self._download, piece, index)
            kept.add(name)
            space.touch(name)
        # The room shrinks when something else fills the disk.
        make_room(0)

    def _warn_if_needed(self, piece: Piece, total: int) -> None:
        if not self._has_warned and any(piece in plan.pieces[: plan.needed or 0] for plan in self._plans.values()):
            self._has_warned = True
            log.warning(
                "The data cache has room for %.3g GiB, too little for the blocks in use, so reading is slow. "
                "Raise data.cache_gib, or set GENK8S_CACHE to a disk that is well over a fifth free.",
                total / 2**30,
            )

    def _request_indexes(self, pieces: Iterable[Piece]) -> None:
        if sum(shard.count for shard in self._indexes) > _INDEXED_RECORDS:
            self._indexes.clear()
        for piece in pieces:
            if not piece.is_whole and not self._has_failed(piece.name):
                self._index(piece.shard)

    def _index(self, shard: DataShard) -> Future[NDArray[Any]]:
        if shard not in self._indexes:
            self._indexes[shard] = self._index_pool.submit(self._store.index, shard)
        return self._indexes[shard]

    def _has_failed(self, name: str) -> bool:
        return time.monotonic() < self._failed.get(name, 0)

    def _size(self, piece: Piece) -> int | None:
        """None if the piece cannot be had now."""
        if self._has_failed(piece.name):
            return None
        if piece.is_whole:
            return piece.shard.size
        try:
            index = self._index(piece.shard).result()
        except Genk8sError:
            del self._indexes[piece.shard]
            self._failed[piece.name] = time.monotonic() + _FAILED_SECONDS
            return None
        return int(index[piece.first + piece.count] - index[piece.first]) + (piece.count + 1) * OFFSET.itemsize

    def _download(self, piece: Piece, index: NDArray[Any] | None) -> None:
        shard, partial, digest = piece.shard, self._folder / (piece.name + COMING), xxhash.xxh3_128()
        offsets = None if index is None else index[piece.first : piece.first + piece.count + 1]
        start, end = (0, shard.size) if offsets is None else (int(offsets[0]), int(offsets[-1]))
        with partial.open("r+b") as file:
            for position in range(start, end, _REQUEST_BYTES):
                file.write(content := self._store.read(shard, position, min(position + _REQUEST_BYTES, end)))
                if offsets is None:
                    digest.update(content)
            if offsets is not None:
                file.write((offsets - offsets[0]).astype(OFFSET).tobytes())
            elif digest.hexdigest() != shard.digest:
                raise self._store.damaged(shard)
        partial.replace(self._folder / piece.name)


def _merged(plans: Iterable[Plan], room: int) -> dict[str, Piece]:
    """The pieces of one data set's plans by name, with the most urgent first."""
    plans = sorted(plans, key=lambda plan: plan.is_held_out)
    if not (streams := [plan.pieces for plan in plans if plan.needed is not None]):
        return {piece.name: piece for plan in plans for piece in plan.pieces}
    # Whole training shards would only repeat the blocks.
    held_out = list(dict.fromkeys(piece for plan in plans if plan.is_held_out for piece in plan.pieces))
    totals = itertools.accumulate(piece.shard.size for piece in held_out)
    first = [piece for piece, total in zip(held_out, totals, strict=True) if total <= room // _HELD_OUT_SHARE]
    in_turn = (piece for pieces in itertools.zip_longest(*streams) for piece in pieces if piece)
    return {piece.name: piece for piece in itertools.chain(first, in_turn)}


def _is_locked(path: Path) -> bool:
    if (lock := try_lock(path)) is not None:
        lock.close()
    return lock is None


def main() -> None:
    url, source, folder, parent = sys.argv[1:]
    # Slurm and a terminal signal every process, and the step under way still needs its data.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # Readers report any trouble with the store themselves.
    logging.getLogger("genk8s_trainers.store").setLevel(logging.ERROR)
    fetcher, code = Fetcher(url, source, Path(folder)), 1
    try:
        with contextlib.suppress(OSError):
            fetcher.run(int(parent))
            code = 0
    except Exception:
        log.exception("The process that fills the data cache has failed.")
    finally:
        fetcher.abandon()
        # An ordinary exit would wait for the requests that are under way.
        os._exit(code)
