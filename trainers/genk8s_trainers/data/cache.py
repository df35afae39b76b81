"""A node's copies of shards in S3, within a size limit.

One background process on each node downloads them while training reads single records from S3. Training draws samples
uniformly, so no shard is worth more than another: the first ones that fit are kept, and never traded for the rest.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import xxhash

from genk8s_trainers.data.format import DataShard, read_manifest, shards_of
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.inputs import RETRY_SECONDS
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.cache_dir import cache_folder

log = logging.getLogger(__name__)

_CHUNK_BYTES = 16 * 2**20
_SPARE_BYTES = 2**30
_RECHECK_SECONDS = 30.0
# GENK8S_CACHE may name a folder that has other files under shards/, which must not be evicted.
_CACHED = "[0-9a-f]" * 32 + ".bin"


class ShardCache:
    def __init__(self, url: str, shards: Sequence[DataShard], limit: int) -> None:
        self._url, self._limit = url, limit
        self._folder = cache_folder("shards")
        self._next_check = 0.0
        self._filler: subprocess.Popen[bytes] | None = None
        totals = itertools.accumulate(shard.size for shard in shards)
        self._kept = [shard for shard, total in zip(shards, totals, strict=True) if total <= limit]

    def path(self, shard: DataShard) -> Path:
        return self._folder / f"{shard.digest}.bin"

    def fill(self) -> None:
        """Start the download unless it is running or done. It never blocks or fails: S3 can serve every read."""
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _RECHECK_SECONDS
        if self._filler is not None:
            self._filler.poll()
        if all(self.path(shard).exists() for shard in self._kept):
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with (self._folder / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A thread would compete with training for the GIL and make forks unsafe, so the download gets a
                # process.
                # It inherits the lock and holds it until it ends.
                code = f"from {__name__} import main; main()"
                command = [sys.executable, "-P", "-c", code, self._url, str(self._limit), str(os.getpid())]
                self._filler = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])
        except BlockingIOError:
            pass
        except OSError as error:
            log.warning("Reading all data from S3, as %s cannot be used: %s", self._folder, error.strerror)
            self._next_check = float("inf")

    def download(self, parent: int) -> None:
        """Fetch the shards that are kept, for as long as the process `parent` lives. The caller holds the lock."""
        store = open_store(self._url, RETRY_SECONDS)
        partial = self._folder / "partial"
        others = set(self._folder.glob(_CACHED)) - {self.path(shard) for shard in self._kept}
        evictable = sorted(others, key=lambda path: path.stat().st_mtime, reverse=True)
        used = sum(path.stat().st_size for path in self._folder.glob(_CACHED))
        for shard in (shard for shard in self._kept if not self.path(shard).exists()):
            while evictable and used + shard.size > self._limit:
                used -= evictable[-1].stat().st_size
                evictable.pop().unlink()
            if shutil.disk_usage(self._folder).free < shard.size + _SPARE_BYTES:
                return
            digest = xxhash.xxh3_128()
            with partial.open("wb") as file:
                for start in range(0, shard.size, _CHUNK_BYTES):
                    if os.getppid() != parent:
                        return
                    chunk = store.read_range(shard.key, start, min(_CHUNK_BYTES, shard.size - start))
                    digest.update(chunk)
                    file.write(chunk)
            if digest.hexdigest() == shard.digest:
                partial.replace(self.path(shard))
                used += shard.size


def main() -> None:
    url, limit, parent = sys.argv[1:]
    # The readers report any trouble with the store themselves.
    with contextlib.suppress(Genk8sError, OSError, KeyboardInterrupt):
        try:
            if manifest := read_manifest(open_store(url, RETRY_SECONDS)):
                shards = [shard for name in (TRAIN, HELD_OUT) for shard in shards_of(manifest["splits"][name])]
                ShardCache(url, shards, int(limit)).download(int(parent))
        finally:
            (cache_folder("shards") / "partial").unlink(missing_ok=True)
