"""Reading parts of stored shards."""

import contextlib
import logging
from typing import Any

from numpy.typing import NDArray

from genk8s_trainers.data.format import DamagedDataError, DataShard, parse_index
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import MissingKeyError, StoreError, open_store

log = logging.getLogger(__name__)

STALL_SECONDS = (3.0, 10.0)
"""The silence that ends a read's first tries. Later ones wait longer, so that a store that is merely slow works."""


class ShardStore:
    """Threads may share one, but a forked process needs its own."""

    def __init__(self, location: str) -> None:
        self._hasty = [open_store(location, 0, seconds) for seconds in STALL_SECONDS]
        self._patient = open_store(location, RETRY_SECONDS)

    def read(self, shard: DataShard, start: int, end: int) -> bytes:
        try:
            content = self._read(shard.key, start, end - start)
        except MissingKeyError:
            raise self.damaged(shard) from None
        if len(content) != end - start:
            raise self.damaged(shard)
        return content

    def index(self, shard: DataShard) -> NDArray[Any]:
        if (index := parse_index(self.read(shard, shard.index_start, shard.size), shard.count, shard.size)) is None:
            raise self.damaged(shard)
        return index

    def damaged(self, shard: DataShard) -> DamagedDataError:
        return DamagedDataError(f"{self._patient.url}/{shard.key}")

    def _read(self, key: str, start: int, length: int) -> bytes:
        for store in self._hasty:
            with contextlib.suppress(StoreError):
                content = store.read_range(key, start, length)
                self._patient.has_answered = True
                return content
            log.debug("Reading %s/%s again.", store.url, key)
        return self._patient.read_range(key, start, length)
