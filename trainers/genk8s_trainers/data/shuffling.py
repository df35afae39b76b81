"""Shuffle the training records while preparing, so that any block of them is a fair sample of the set.

The source is read in its own order, which archives and Parquet files need. Its items are first stored in staged shards,
each shuffled in itself. A final shard then takes one slice from each of many staged ones, which are spread over the
whole source, and shuffles again. An item's records stay together and in order.
"""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from genk8s_trainers.data.format import OFFSET, DataShard, store_shard
from genk8s_trainers.data.permutation import permutation
from genk8s_trainers.data.preparer import TRAIN
from genk8s_trainers.data.shard_store import ShardStore
from genk8s_trainers.store import Store

MIN_ITEMS = 8192
"""Fewer items are never read in blocks, so they keep their order."""
FAN_IN = 128
"""The most staged shards that one final shard draws from, at a request each."""
_PARALLEL_REQUESTS = 16

Bundle = list[bytes | memoryview]
"""The encoded records of one item."""


def stage(store: Store, prefix: str, bundles: Sequence[Bundle]) -> dict[str, Any]:
    """Store a staged shard, and return its entry in the part's receipt.

    Its last record is no sample, but the number of each item's first record, followed by the count of records.
    """
    bundles = [bundles[number] for number in permutation(len(bundles), prefix.rpartition("/")[2])]
    edges = np.cumsum([0, *map(len, bundles)]).astype(OFFSET)
    shard = store_shard(store, prefix, [*itertools.chain(*bundles), edges.tobytes()])
    return dataclasses.asdict(shard) | {"items": len(bundles)}


class Shuffle:
    """The second pass. Its parts, one for each final shard, can be done by any processes in any order."""

    def __init__(self, store: Store, staged: Sequence[Mapping[str, Any]], shard_bytes: int) -> None:
        self._store, self._reader = store, ShardStore(store.url)
        self._staged = [DataShard(*(entry[key] for key in ("key", "count", "size", "digest"))) for entry in staged]
        groups = -(-len(staged) // FAN_IN)
        self._parts: list[tuple[range, int, int]] = []
        for members in (range(group, len(staged), groups) for group in range(groups)):
            slices = -(-sum(self._staged[member].size for member in members) // shard_bytes)
            self._parts += [(members, number, slices) for number in range(slices)]
        self._tables = functools.lru_cache(FAN_IN)(self._read_tables)

    def __len__(self) -> int:
        return len(self._parts)

    def write(self, part: int) -> DataShard | None:
        members, number, slices = self._parts[part]
        with ThreadPoolExecutor(_PARALLEL_REQUESTS) as pool:
            found = pool.map(lambda member: self._slice(member, (number + member) % slices, slices), members)
            bundles = list(itertools.chain.from_iterable(found))
        records = [record for place in permutation(len(bundles), "final", part) for record in bundles[place]]
        return store_shard(self._store, f"shards/{TRAIN}-{part:05}-000", records) if records else None

    def _slice(self, member: int, number: int, slices: int) -> list[Bundle]:
        index, edges = self._tables(member)
        first, last = ((len(edges) - 1) * edge // slices for edge in (number, number + 1))
        if first == last:
            return []
        offsets = index[edges[first] : edges[last] + 1].tolist()
        content = memoryview(self._reader.read(self._staged[member], offsets[0], offsets[-1]))
        records = (content[start - offsets[0] : end - offsets[0]] for start, end in itertools.pairwise(offsets))
        return [list(itertools.islice(records, count)) for count in np.diff(edges[first : last + 1]).tolist()]

    def _read_tables(self, member: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        index = self._reader.index(shard := self._staged[member])
        return index, np.frombuffer(self._reader.read(shard, *index[-2:].tolist()), OFFSET).astype(np.int64)
