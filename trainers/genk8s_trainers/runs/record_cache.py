"""One object that holds copies of many small records, so that reading a long run takes few requests."""

import contextlib
import functools
import gzip
import json
import zlib
from typing import Any

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import MissingKeyError, Store, open_store

FORMAT_VERSION = 1
NEWEST_LEFT_OUT = 4
"""The newest records may still change, so they are always read from their own objects."""
_REWRITE_AFTER = 8


class RecordCache:
    """It is only a cache: any reader may write it, and one that is missing or damaged is made again."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._key = store, f"index/{name}.json.gz"
        self._unwritten = 0

    @functools.cached_property
    def records(self) -> dict[str, Any]:
        with contextlib.suppress(MissingKeyError, OSError, EOFError, zlib.error, ValueError):
            stored = json.loads(gzip.decompress(self._store.read(self._key)))
            if stored["format_version"] == FORMAT_VERSION:
                return dict(stored["records"])
        return {}

    def update(self, records: dict[str, Any]) -> None:
        self._unwritten += sum(self.records.get(name) != record for name, record in records.items())
        self.records = records
        if self._unwritten >= _REWRITE_AFTER:
            self._unwritten = 0
            content = json.dumps({"format_version": FORMAT_VERSION, "records": records}).encode()
            # A reader may lack the right to write, so this is tried only once.
            with contextlib.suppress(Genk8sError):
                open_store(self._store.url, retry_seconds=0).write(self._key, gzip.compress(content))
