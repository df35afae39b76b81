"""Appending lines to a store, which can only write whole objects."""

import threading

from genk8s_trainers.secrets import mask
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_all

_LINES_PER_PART = 1000
_MOST_UNWRITTEN_PARTS = 8
MOST_UNWRITTEN_LINES = _MOST_UNWRITTEN_PARTS * _LINES_PER_PART


class Journal:
    """A series of numbered objects, the last of which is written again until it is full."""

    def __init__(self, store: Store, prefix: str, suffix: str) -> None:
        self._store, self._prefix, self._suffix = store, prefix, suffix
        self._parts: dict[int, list[str]] = {}
        self._appended = self._written = 0
        self._lines_lock, self._flush_lock = threading.Lock(), threading.Lock()

    def append(self, line: str) -> None:
        line = mask(line) if self._suffix == ".log" else line
        with self._lines_lock:
            number = self._appended // _LINES_PER_PART
            self._parts.setdefault(number, []).append(line)
            # While the store is down, the oldest lines are dropped so that memory stays bounded.
            self._parts.pop(number - _MOST_UNWRITTEN_PARTS, None)
            self._appended += 1

    def flush(self) -> None:
        with self._flush_lock:
            with self._lines_lock:
                appended = self._appended
                parts = {number: list(lines) for number, lines in self._parts.items() if appended > self._written}
            for number, lines in parts.items():
                content = "".join(f"{line}\n" for line in lines).encode(errors="replace")
                self._store.write(f"{self._prefix}{number:06d}{self._suffix}", content)
                if len(lines) == _LINES_PER_PART:
                    with self._lines_lock:
                        self._parts.pop(number, None)
            self._written = appended


def read_lines(store: Store, keys: list[str]) -> list[str]:
    parts = read_all(store.read, keys)
    return [line.decode(errors="replace") for part in parts for line in part.splitlines()]
