"""Random access to prepared data in a folder or in S3."""

import collections
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.data.cache import ShardCache
from genk8s_trainers.data.format import OFFSET, Codec, DamagedDataError, DataShard, read_manifest, shards_of
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Record
from genk8s_trainers.data.shapes import check_one_shape
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import MissingKeyError, Store, is_remote, open_store

if TYPE_CHECKING:
    from torch import Tensor

_OPEN_FILES = 256
_PARALLEL_REQUESTS = 16


class PreparedData:
    def __init__(self, location: str, cache_gib: float = 0) -> None:
        manifest = read_manifest(open_store(location, RETRY_SECONDS))
        if manifest is None:
            raise UserError(f"There are no prepared data at {location}. Run `genk8s prepare` first.")
        self.kind: str = manifest["kind"]
        self.info: Mapping[str, Any] = manifest["info"]
        self.recipe: Mapping[str, Any] = manifest.get("recipe", {})
        self.fingerprint: str = manifest["fingerprint"]
        splits = manifest["splits"]
        shards = shards_of(splits[TRAIN]) + shards_of(splits[HELD_OUT])
        cache = ShardCache(location, shards, int(cache_gib * 2**30)) if is_remote(location) else None
        self.train = Records(location, splits[TRAIN], self.fingerprint, cache)
        self.held_out = Records(location, splits[HELD_OUT], self.fingerprint, cache)


class Records:
    """One split. It may be used on both sides of a fork, by one thread in each process."""

    def __init__(self, location: str, split: Mapping[str, Any], fingerprint: str, cache: ShardCache | None) -> None:
        self.fingerprint = fingerprint
        self.fields = tuple(sorted(split["fields"]))
        self._location = location if cache else str(Path(location).expanduser().absolute())
        self._cache = cache
        self._codec = Codec(split["fields"])
        self._shards = shards_of(split)
        self._firsts = np.cumsum([0, *(shard.count for shard in self._shards)])
        self._indexes: dict[int, NDArray[Any]] = {}
        self._files: collections.OrderedDict[int, _OpenFile] = collections.OrderedDict()
        self._stores: dict[int, Store] = {}

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def read(self, indices: Sequence[int] | NDArray[np.int64]) -> list[Record]:
        """These records, as read-only arrays."""
        wanted = np.asarray(indices, np.int64)
        if wanted.size and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"The data have {len(self)} records.")
        numbers = np.searchsorted(self._firsts, wanted, side="right") - 1
        places = list(zip(numbers.tolist(), (wanted - self._firsts[numbers]).tolist(), strict=True))
        if hasattr(os, "posix_fadvise"):
            # Announce all the reads first, because a disk serves concurrent requests far faster than serial ones.
            for place in places:
                if (span := self._span_on_disk(*place)) is not None:
                    os.posix_fadvise(*span, os.POSIX_FADV_WILLNEED)
        found = [self._read_from_disk(*place) for place in places]
        missing = [place for place, record in zip(places, found, strict=True) if record is None]
        fetched = iter(self._fetch(missing) if missing else ())
        return [next(fetched) if record is None else record for record in found]

    def scan(self) -> Iterator[Record]:
        """Yield all records in order, with one request for each shard. This suits data that are kept in memory."""
        store = open_store(self._location, RETRY_SECONDS)
        for number, shard in enumerate(self._shards):
            try:
                content = store.read(shard.key)
            except MissingKeyError:
                content = b""
            if not self._keep_index(number, content[shard.index_start :]):
                raise self._damaged(shard)
            for start, end in itertools.pairwise(self._indexes[number].tolist()):
                if (record := self._codec.decode(content[start:end])) is None:
                    raise self._damaged(shard)
                yield record

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator | None = None) -> "dict[str, Tensor]":
        """Stack each field of these records. With this, a split whose records have one shape is a `Dataset`."""
        import torch

        records = self.read(indices)
        for name in self.fields:
            check_one_shape(name, (record[name].shape for record in records))
        return {name: torch.from_numpy(np.stack([record[name] for record in records])) for name in self.fields}

    def _read_from_disk(self, number: int, position: int) -> Record | None:
        """Return the record, or None if it must come from S3. A damaged copy in the cache is deleted."""
        shard, record = self._shards[number], None
        if (span := self._span_on_disk(number, position)) is not None:
            descriptor, start, length = span
            record = self._codec.decode(os.pread(descriptor, length, start))
        if record is None and self._cache is None:
            raise self._damaged(shard)
        if record is None and number in self._files and self._cache is not None:
            del self._files[number]
            self._indexes.pop(number, None)
            self._cache.path(shard).unlink(missing_ok=True)
        return record

    def _span_on_disk(self, number: int, position: int) -> tuple[int, int, int] | None:
        """A record's descriptor, start and length, unless its shard is not here or has no whole index."""
        if (file := self._open(number)) is None:
            return None
        if number not in self._indexes:
            shard = self._shards[number]
            index = os.pread(file.descriptor, shard.size - shard.index_start, shard.index_start)
            if not self._keep_index(number, index):
                return None
        start, end = self._indexes[number][position : position + 2].tolist()
        return file.descriptor, start, end - start

    def _open(self, number: int) -> "_OpenFile | None":
        if number not in self._files:
            shard = self._shards[number]
            path = self._cache.path(shard) if self._cache else Path(self._location, shard.key)
            try:
                self._files[number] = _OpenFile(path)
            except (FileNotFoundError, NotADirectoryError):
                return None
            if len(self._files) > _OPEN_FILES:
                self._files.popitem(last=False)
        return self._files[number]

    def _fetch(self, places: list[tuple[int, int]]) -> list[Record]:
        """Read just these records from S3, so that no step waits for a shard."""
        assert self._cache is not None
        # A client's connections must not be shared with a forked process.
        if os.getpid() not in self._stores:
            self._stores[os.getpid()] = open_store(self._location, RETRY_SECONDS)
        store = self._stores[os.getpid()]
        self._cache.fill()

        def read(shard: DataShard, start: int, end: int) -> bytes:
            try:
                return store.read_range(shard.key, start, end - start)
            except MissingKeyError:
                raise self._damaged(shard) from None

        def fetch_index(number: int) -> None:
            shard = self._shards[number]
            if not self._keep_index(number, read(shard, shard.index_start, shard.size)):
                raise self._damaged(shard)

        def fetch_record(place: tuple[int, int]) -> Record:
            number, position = place
            start, end = self._indexes[number][position : position + 2].tolist()
            if (record := self._codec.decode(read(self._shards[number], start, end))) is None:
                raise self._damaged(self._shards[number])
            return record

        # No thread outlives the call, so the process can be forked at any time between calls.
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            list(pool.map(fetch_index, {number for number, _ in places} - self._indexes.keys()))
            return list(pool.map(fetch_record, places))

    def _keep_index(self, number: int, content: bytes) -> bool:
        shard = self._shards[number]
        if len(content) == shard.size - shard.index_start:
            index = np.frombuffer(content, OFFSET)
            if index[0] == 0 and index[-1] == shard.index_start and (index[1:] > index[:-1]).all():
                self._indexes[number] = index
        return number in self._indexes

    def _damaged(self, shard: DataShard) -> DamagedDataError:
        return DamagedDataError(f"{self._location.rstrip('/')}/{shard.key}")


class _OpenFile:
    """A descriptor that is only read at explicit offsets, so forked processes can share it."""

    descriptor = -1

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)
