"""Random access to prepared data in a folder or in S3."""

import collections
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.data.format import (
    OFFSET,
    Codec,
    DamagedDataError,
    DataShard,
    parse_index,
    read_manifest,
    shards_of,
)
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Record
from genk8s_trainers.data.shapes import check_one_shape
from genk8s_trainers.data.shard_store import ShardStore
from genk8s_trainers.data.streaming.cache import ShardCache
from genk8s_trainers.data.streaming.plans import Piece
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import is_remote, open_store

if TYPE_CHECKING:
    from torch import Tensor

_OPEN_FILES = 256
_PARALLEL_REQUESTS = 16
_INDEXED_RECORDS = 2**24
_REFILL_SECONDS = 30.0
_CAN_ADVISE = hasattr(os, "posix_fadvise")

_Place = tuple[int, int]
"""The number of a piece, and a record's position in it."""


class PreparedData:
    def __init__(self, location: str, cache_gib: float = 0) -> None:
        manifest = read_manifest(open_store(location, RETRY_SECONDS))
        if manifest is None:
            raise UserError(f"There are no prepared data at {location}. Run `genk8s prepare` first.")
        self.kind: str = manifest["kind"]
        self.info: Mapping[str, Any] = manifest["info"]
        self.recipe: Mapping[str, Any] = manifest.get("recipe", {})
        self.fingerprint: str = manifest["fingerprint"]
        self.train, self.held_out = (
            Records(
                location,
                manifest["splits"][name],
                self.fingerprint,
                ShardCache(location, self.fingerprint, int(cache_gib * 2**30), name == HELD_OUT)
                if is_remote(location)
                else None,
            )
            for name in (TRAIN, HELD_OUT)
        )


class Records:
    """One split. It may be used on both sides of a fork, by one thread in each process."""

    def __init__(self, location: str, split: Mapping[str, Any], fingerprint: str, cache: ShardCache | None) -> None:
        self.fingerprint = fingerprint
        self.fields = tuple(sorted(split["fields"]))
        self.shuffled_items: int | None = split.get("shuffled_items")
        """How many items the records came from, if they were shuffled when they were prepared."""
        self._location = location if cache else str(Path(location).expanduser().absolute())
        self._cache = cache
        self._codec = Codec(split["fields"])
        self._shards = shards_of(split)
        self.size = sum(shard.size for shard in self._shards)
        """The stored bytes."""
        self._shard_firsts = np.cumsum([0, *(shard.count for shard in self._shards)])
        # A piece is a file on this node's disk: a whole shard, or the part of one that lies in a block.
        self._firsts, self._is_streamed, self._next_fill = self._shard_firsts, False, 0.0
        self._indexes, self._shard_indexes = _Indexes(), _Indexes()
        self._files: collections.OrderedDict[int, _OpenFile] = collections.OrderedDict()
        self._stores: dict[int, ShardStore] = {}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, indices: Sequence[int] | NDArray[np.int64]) -> list[Record]:
        """These records, as read-only arrays."""
        wanted = np.asarray(indices, np.int64)
        if wanted.size and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"The data have {len(self)} records.")
        places = _places(self._firsts, wanted)
        found = self._read_from_disk(places)
        missing = [slot for slot, record in enumerate(found) if record is None]
        if missing and self._cache and self._is_streamed:
            self._cache.wait_for(map(self._piece, {places[slot][0] for slot in missing}))
            for slot, record in zip(missing, self._read_from_disk([places[slot] for slot in missing]), strict=True):
                found[slot] = record
            missing = [slot for slot in missing if found[slot] is None]
        fetched = iter(self._fetch(wanted[missing]) if missing else ())
        return [next(fetched) if record is None else record for record in found]

    def stream(self, starts: NDArray[np.int64]) -> bool:
        """Cache blocks that begin at these records instead of whole shards, and say whether there is a cache."""
        if self._cache is None or not self._cache.limit:
            return False
        self._firsts, self._is_streamed = np.union1d(self._shard_firsts, starts), True
        self._indexes.clear()
        self._files.clear()
        return True

    def expect(self, now: Iterable[range], later: Iterable[range]) -> None:
        """Tell the cache which records are being read, and which will be next. It may drop all others."""
        assert self._cache

        def numbers(spans: Iterable[range]) -> dict[int, None]:
            edges = (np.searchsorted(self._firsts, [span[0], span[-1]], side="right").tolist() for span in spans)
            return {number: None for first, last in edges for number in range(first - 1, last)}

        needed = numbers(now)
        self._cache.announce(list(map(self._piece, needed | numbers(later))), len(needed))

    def scan(self) -> Iterator[Record]:
        """Yield all records in order, with one request for each shard. This suits data that are kept in memory."""
        for shard in self._shards:
            content = self._store.read(shard, 0, shard.size)
            if (index := parse_index(content[shard.index_start :], shard.count, shard.size)) is None:
                raise self._damaged(shard)
            for start, end in itertools.pairwise(index.tolist()):
                if (record := self._codec.decode(content[start:end])) is None:
                    raise self._damaged(shard)
                yield record

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator | None = None) -> dict[str, Any]:
        """Stack each field of these records. With this, a split whose records have one shape is a `Dataset`."""
        records = self.read(indices)
        return {name: _stacked(name, [record[name] for record in records]) for name in self.fields}

    def _piece(self, number: int) -> Piece:
        first, end = self._firsts[number : number + 2].tolist()
        shard = int(self._shard_firsts.searchsorted(first, side="right")) - 1
        return Piece(self._shards[shard], first - int(self._shard_firsts[shard]), end - first)

    def _read_from_disk(self, places: list[_Place]) -> list[Record | None]:
        """Return each record, or None if it must come from S3. A damaged copy in the cache is deleted."""
        by_piece = collections.defaultdict(list)
        for slot, (number, position) in enumerate(places):
            by_piece[number].append((slot, position))
        found: list[Record | None] = [None] * len(places)
        numbers = list(by_piece)
        for first in range(0, len(numbers), _OPEN_FILES):
            reads = [
                (slot, file, start := file.index.item(position), file.index.item(position + 1) - start)
                for number in numbers[first : first + _OPEN_FILES]
                if (file := self._open(number))
                for slot, position in by_piece[number]
            ]
            if _CAN_ADVISE and not self._is_streamed:
                # Announce all the reads first, because a disk serves concurrent requests far faster than serial ones.
                for _, file, offset, length in reads:
                    os.posix_fadvise(file.descriptor, offset, length, os.POSIX_FADV_WILLNEED)
            for slot, file, offset, length in reads:
                found[slot] = self._codec.decode(os.pread(file.descriptor, length, offset))
                if found[slot] is None:
                    self._discard(places[slot][0])
        if self._is_streamed:
            # An evicted piece keeps its room on the disk for as long as it is open.
            self._files.clear()
        return found

    def _open(self, number: int) -> "_OpenFile | None":
        if number in self._files:
            return self._files[number]
        piece = self._piece(number)
        try:
            file = _OpenFile(self._cache.path(piece) if self._cache else f"{self._location}/{piece.shard.key}")
        except (FileNotFoundError, NotADirectoryError):
            if self._cache is None:
                raise self._damaged(piece.shard) from None
            return None
        if (index := self._indexes.get(number)) is None:
            size, length = os.fstat(file.descriptor).st_size, (piece.count + 1) * OFFSET.itemsize
            content = os.pread(file.descriptor, length, max(0, size - length))
            if (index := parse_index(content, piece.count, size)) is None:
                self._discard(number)
                return None
            self._indexes.keep(number, index)
        if _CAN_ADVISE and self._is_streamed:
            # The steps of this round will read all of it.
            os.posix_fadvise(file.descriptor, 0, 0, os.POSIX_FADV_WILLNEED)
        file.index, self._files[number] = index, file
        if len(self._files) > _OPEN_FILES:
            self._files.popitem(last=False)
        return file

    def _discard(self, number: int) -> None:
        if self._cache is None:
            raise self._damaged(self._piece(number).shard)
        self._files.pop(number, None)
        self._indexes.pop(number, None)
        Path(self._cache.path(self._piece(number))).unlink(missing_ok=True)

    @property
    def _store(self) -> ShardStore:
        # A client's connections must not be shared with a forked process.
        if os.getpid() not in self._stores:
            self._stores[os.getpid()] = ShardStore(self._location)
        return self._stores[os.getpid()]

    def _fetch(self, indices: NDArray[np.int64]) -> list[Record]:
        """Read just these records from S3, so that no step waits for a shard."""
        store, places = self._store, _places(self._shard_firsts, indices)
        self._fill()
        indexes = {number: self._shard_indexes.get(number) for number, _ in places}

        def fetch_record(place: _Place) -> Record:
            number, position = place
            index = indexes[number]
            assert index is not None
            content = store.read(self._shards[number], *index[position : position + 2].tolist())
            if (record := self._codec.decode(content)) is None:
                raise self._damaged(self._shards[number])
            return record

        # No thread outlives the call, so the process can be forked at any time between calls.
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            unknown = [number for number, index in indexes.items() if index is None]
            for number, index in zip(unknown, pool.map(store.index, [self._shards[n] for n in unknown]), strict=True):
                indexes[number] = index
                self._shard_indexes.keep(number, index)
            return list(pool.map(fetch_record, places))

    def _fill(self) -> None:
        """Without a plan, every shard is read equally often. So the first ones that fit are kept, and never traded."""
        if self._cache and not self._is_streamed and time.monotonic() >= self._next_fill:
            self._next_fill = time.monotonic() + _REFILL_SECONDS
            totals = np.cumsum([shard.size for shard in self._shards])
            self._cache.announce(list(map(self._piece, range(np.count_nonzero(totals <= self._cache.limit)))))

    def _damaged(self, shard: DataShard) -> DamagedDataError:
        return DamagedDataError(f"{self._location.rstrip('/')}/{shard.key}")


def _places(firsts: NDArray[np.int64], indices: NDArray[np.int64]) -> list[_Place]:
    numbers = np.searchsorted(firsts, indices, side="right") - 1
    return list(zip(numbers.tolist(), (indices - firsts[numbers]).tolist(), strict=True))


class _Indexes(dict[int, NDArray[Any]]):
    """It starts afresh when it is full, so that its memory does not grow with the data."""

    _records = 0

    def keep(self, number: int, index: NDArray[Any]) -> None:
        self._records += len(index)
        if self._records > _INDEXED_RECORDS:
            self.clear()
            self._records = len(index)
        self[number] = index


def _stacked(name: str, values: list[Any]) -> "Tensor | list[str]":
    import torch

    if isinstance(values[0], str):
        return values
    check_one_shape(name, (value.shape for value in values))
    return torch.from_numpy(np.stack(values))


class _OpenFile:
    """A descriptor that is only read at explicit offsets, so forked processes can share it."""

    descriptor = -1
    index: NDArray[Any]

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
