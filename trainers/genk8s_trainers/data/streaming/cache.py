"""The reader's side of the cache: announcing pieces, and waiting for those that are on their way."""

import logging
import os
import subprocess
import sys
import time
from collections.abc import Iterable

import xxhash

from genk8s_trainers.data.streaming.plans import COMING, Piece, Plan, PlanFile, plans_folder, try_lock
from genk8s_trainers.utils.cache_dir import cache_folder, room_for_shards

log = logging.getLogger(__name__)

WAIT_SECONDS = 5.0
"""After this long, a read asks S3 for its own records. So training goes on while a slow link fills the cache."""
_RESTART_SECONDS = 5.0
_POLL_SECONDS = 0.002
_FETCHER = "from genk8s_trainers.data.streaming.fetcher import main; main()"


class ShardCache:
    """One split's use of the cache. Nothing here fails, as S3 can serve every read."""

    def __init__(self, url: str, fingerprint: str, limit: int, is_held_out: bool) -> None:
        self.limit, self._url, self._is_held_out = int(min(limit, room_for_shards())), url, is_held_out
        self._folder = cache_folder("shards")
        self._source = xxhash.xxh3_64_hexdigest(f"{url}\0{fingerprint}".encode(errors="backslashreplace"))
        self._plan: PlanFile | None = None
        self._fetcher: subprocess.Popen[bytes] | None = None
        self._next_start = 0.0

    def path(self, piece: Piece) -> str:
        return f"{self._folder}/{piece.name}"

    def announce(self, pieces: list[Piece], needed: int | None = None) -> None:
        """Replace this reader's plan. The arguments are those of a `Plan`."""
        if not self.limit:
            return
        try:
            self._plan = self._plan or PlanFile(plans_folder(self._folder), self._source)
            self._plan.write(Plan(self.limit, pieces, self._is_held_out, needed))
            if not all(os.access(self.path(piece), os.F_OK) for piece in pieces):
                self._ensure_fetcher()
        except OSError as error:
            self._give_up(error)

    def wait_for(self, pieces: Iterable[Piece]) -> None:
        """Return once none of these pieces is about to arrive."""
        deadline = time.monotonic() + WAIT_SECONDS
        try:
            for path in map(self.path, pieces if self._plan else ()):
                while not os.access(path, os.F_OK) and time.monotonic() < deadline and self._is_coming(path):
                    time.sleep(_POLL_SECONDS)
        except OSError as error:
            self._give_up(error)

    def _is_coming(self, path: str) -> bool:
        assert self._plan
        return self._ensure_fetcher() and (self._plan.is_pending or os.access(path + COMING, os.F_OK))

    def _ensure_fetcher(self) -> bool:
        """Start the node's fetcher unless it is running, and say whether there is one now."""
        if (lock := try_lock(plans_folder(self._folder) / f"{self._source}.fetcher")) is None:
            return True
        with lock:
            if self._fetcher is not None and self._fetcher.poll() == 0:
                self._next_start = 0.0
            if time.monotonic() < self._next_start:
                return False
            self._next_start = time.monotonic() + _RESTART_SECONDS
            # A thread would compete with training for the GIL and make forks unsafe, so the fetcher is a process.
            # It inherits the lock, and holds it until it ends.
            command = [
                sys.executable,
                "-P",
                "-c",
                _FETCHER,
                self._url,
                self._source,
                str(self._folder),
                str(os.getpid()),
            ]
            self._fetcher = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[lock.fileno()])
        return True

    def _give_up(self, error: OSError) -> None:
        if isinstance(error, FileNotFoundError):
            # Someone has emptied the cache. The next plan makes its folder again.
            self._plan = None
            return
        log.warning("Reading all data from S3, as %s cannot be used: %s", self._folder, error.strerror)
        self.limit, self._plan = 0, None
