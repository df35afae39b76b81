"""How any number of processes share out parts of a job through a store, when any of them may die.

A claim only saves work: if two processes do one part after all, the first receipt wins.
"""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import MissingKeyError, Store

HEARTBEAT_SECONDS = 3.0
STALE_SECONDS = 20.0
_WAIT_SECONDS = 0.5


def share_out(store: Store, prefix: str, count: int, work: Callable[[int], bytes]) -> Iterator[tuple[int, bytes]]:
    """Yield each part's number and receipt as it finishes, and meanwhile do the parts that nobody has claimed."""
    claims = Claims(store, f"{prefix}claims/")
    left = {f"{part:05}": part for part in range(count)}
    folder = f"{prefix}done/"
    while True:
        for name in store.children(folder):
            if name in left:
                yield left.pop(name), store.read(folder + name)
        if not left:
            return
        free = next((name for name, part in left.items() if claims.take(part)), None)
        if free is None:
            time.sleep(_WAIT_SECONDS)
            continue
        with claims.holding(left[free]):
            # Its last holder may have finished since we looked.
            if free not in store.children(folder):
                store.create(folder + free, work(left[free]))


class Claims:
    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix
        self._seen: dict[int, tuple[bytes, float]] = {}

    def take(self, part: int) -> bool:
        """Claim a part that is free or whose heartbeat has stopped.

        Only the local clock is used, so skew does not matter.
        """
        key = self._key(part)
        try:
            beat = self._store.read(key)
        except MissingKeyError:
            return self._store.create(key, uuid.uuid4().hex.encode())
        if part not in self._seen or self._seen[part][0] != beat:
            self._seen[part] = beat, time.monotonic()
        if time.monotonic() - self._seen[part][1] < STALE_SECONDS:
            return False
        # The key names the last heartbeat, so only one of the processes that saw it takes over. The new heartbeat lets
        # the others try again if that one dies at once.
        del self._seen[part]
        won = self._store.create(f"{key}.after-{beat.hex()[:64]}", uuid.uuid4().hex.encode())
        self._beat(part)
        return won

    @contextlib.contextmanager
    def holding(self, part: int) -> Iterator[None]:
        ended = threading.Event()

        def send_heartbeats() -> None:
            while not ended.wait(HEARTBEAT_SECONDS):
                self._beat(part)

        thread = threading.Thread(target=send_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()
            with contextlib.suppress(Genk8sError):
                self._store.delete([self._key(part)])

    def _beat(self, part: int) -> None:
        with contextlib.suppress(Genk8sError):
            self._store.write(self._key(part), uuid.uuid4().hex.encode())

    def _key(self, part: int) -> str:
        return f"{self._prefix}{part:05}"
