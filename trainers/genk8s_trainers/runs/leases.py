"""Telling a run that is being trained from one whose trainer was killed.

Each node rewrites a lease in the run every few seconds, and holds a lock on a file of its own machine. From that
machine the lock gives the answer at once. From another, the lease is watched until it changes or falls silent.
"""

import contextlib
import dataclasses
import fcntl
import functools
import logging
import os
import socket
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS, Attempt, AttemptRecord
from genk8s_trainers.store import Store, is_remote, open_store
from genk8s_trainers.store.records import read_all, read_record

log = logging.getLogger(__name__)

SILENCE_SECONDS = 4 * PROGRESS_SECONDS
_STALE_SECONDS = 120.0
"""A lease this old is not watched. The margin is for clocks that disagree."""
_FOLDER = "leases/"


class LiveRunError(UserError):
    """Another job or command is training the run."""


@dataclasses.dataclass
class Lease:
    host: str
    since: float
    time: float


class Leases:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._place = ascii(store.url if is_remote(store.url) else str(Path(store.url).resolve()))
        self._silent: set[tuple[str, float]] = set()

    @contextlib.contextmanager
    def held(self, job: str) -> Iterator[None]:
        """Mark the run as being trained by `job`, unless another job was first."""
        self.check(job)
        lease = Lease(socket.gethostname(), time.time(), time.time())
        key, done = f"{_folder_of(job)}{uuid.uuid4().hex}.json", threading.Event()
        # A renewal that is retried for long would keep the process from ending.
        impatient = open_store(self._store.url, retry_seconds=0)

        def renew() -> None:
            while not done.wait(PROGRESS_SECONDS):
                with contextlib.suppress(Genk8sError):
                    impatient.write_json(key, vars(lease) | {"time": time.time()})

        renewing = threading.Thread(target=renew, name="lease", daemon=True)
        with _lock_file(key).open("x") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            print(self._place, end="", file=lock, flush=True)
            # A forked data loader would keep the lock after this process was killed.
            os.register_at_fork(after_in_child=lock.close)
            renewing.start()
            try:
                self._store.write_json(key, vars(lease))
                # Of two that start together, each may have found the run free.
                self.check(job, before=lease.since)
                yield
            finally:
                done.set()
                renewing.join(PROGRESS_SECONDS)
                # If the lease stays, so does the file, whose free lock shows that the lease is dead.
                with contextlib.suppress(Genk8sError):
                    impatient.delete([key])
                    _lock_file(key).unlink(missing_ok=True)

    def check(self, job: str | None, latest: AttemptRecord | None = None, before: float | None = None) -> None:
        """Raise `LiveRunError` if a job other than `job` is alive. Its `latest` attempt counts if it has no lease."""
        keys = self._of_others(job)
        leases = {key: lease for key, lease in zip(keys, read_all(self._read, keys), strict=True) if lease}
        hosts, watched = {}, {}
        for key, lease in leases.items():
            if before is None or lease.since <= before:
                hosts[key] = f" on {lease.host}"
                if is_locked := _is_locked(key, self._place):
                    raise self._refusal(hosts[key])
                if is_locked is None:
                    watched[key] = lease.time, functools.partial(self._time_of_lease, key)
        has_no_lease = latest and not any(key.startswith(_folder_of(latest.claim.job)) for key in leases)
        if latest and has_no_lease and latest.cause is None and latest.claim.job != job and latest.claim.world_size:
            if not latest.progress.time and latest.claim.code is None:
                # Releases without leases give no sign of life while they start.
                raise self._refusal("")
            watched["progress"] = latest.progress.time, functools.partial(self._time_of_progress, latest.number)

        watched = {
            key: (seen, read)
            for key, (seen, read) in watched.items()
            if time.time() - seen < _STALE_SECONDS and (key, seen) not in self._silent
        }
        if watched:
            log.info("Watching %s for up to %.0f s, to see if its trainer is alive.", self._store.url, SILENCE_SECONDS)
        deadline = time.monotonic() + SILENCE_SECONDS
        while watched and time.monotonic() < deadline:
            time.sleep(SILENCE_SECONDS / 20)
            for key, (seen, read) in list(watched.items()):
                if (now := read()) is None:
                    del watched[key]
                elif now != seen:
                    raise self._refusal(hosts.get(key, ""))
        self._silent |= {(key, seen) for key, (seen, _) in watched.items()}

    def seem_live(self) -> bool:
        """Answers at once, so a node that was killed on another machine still counts for a while."""

        def is_live(key: str) -> bool:
            if (is_locked := _is_locked(key, self._place)) is not None:
                return is_locked
            return (lease := self._read(key)) is not None and time.time() - lease.time < 2 * SILENCE_SECONDS

        return any(read_all(is_live, self._of_others(None)))

    def clear_others(self, job: str) -> None:
        """Remove the leases that killed jobs have left. Call it only once `job` has claimed the run."""
        keys = self._of_others(job)
        self._store.delete(keys)
        for key in (key for key in keys if _is_locked(key, self._place) is False):
            with contextlib.suppress(OSError):
                _lock_file(key).unlink()

    def _of_others(self, job: str | None) -> list[str]:
        keys = [key for key in self._store.sizes(_FOLDER) if key.endswith(".json") and Path(key).stem.isalnum()]
        return [key for key in keys if key.count("/") == 2 and not (job and key.startswith(_folder_of(job)))]

    def _read(self, key: str) -> Lease | None:
        return read_record(self._store, key, Lease)

    def _time_of_lease(self, key: str) -> float | None:
        return lease.time if (lease := self._read(key)) else None

    def _time_of_progress(self, number: int) -> float | None:
        record = Attempt(self._store, number).read(is_latest=True)
        return record.progress.time if record and record.cause is None else None

    def _refusal(self, where: str) -> LiveRunError:
        return LiveRunError(
            f"Something{where} is training {self._store.url}.\nStop that first, or choose another --out."
        )


def _folder_of(job: str) -> str:
    return f"{_FOLDER}{quote(job, safe='')}/"


def _lock_file(key: str) -> Path:
    return Path(tempfile.gettempdir(), f"genk8s-lease-{Path(key).stem}")


def _is_locked(key: str, place: str) -> bool | None:
    """None if the lock cannot tell: the lease was taken on another machine, or came here with a copy of its run."""
    try:
        with _lock_file(key).open() as file:
            if file.read() != place:
                return None
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False
