"""A node's logs and the endings of its attempts, which it keeps until the store has taken them."""

import collections
import contextlib
from collections.abc import Callable

from genk8s_trainers.runs.attempts import Attempt, Failure
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.journal import MOST_UNWRITTEN_LINES, Journal
from genk8s_trainers.store import Store


class Records:
    """Only `flush` uses the store, and only that may be called from another thread."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._attempt: int | None = None
        self._early_lines: collections.deque[tuple[int, str]] = collections.deque(maxlen=MOST_UNWRITTEN_LINES)
        self._journals: dict[tuple[int, int], Journal] = {}
        self._ends: dict[int, tuple[Cause, Failure | None]] = {}
        self._writes: list[Callable[[], None]] = []

    def log_in(self, attempt: int | None) -> None:
        """Put lines into this attempt's logs from now on. With None, they wait for the next that has a number."""
        self._attempt = attempt
        while attempt and self._early_lines:
            self.add_line(*self._early_lines.popleft())

    def add_line(self, rank: int, text: str) -> None:
        if self._attempt is None:
            self._early_lines.append((rank, text))
            return
        if (key := (self._attempt, rank)) not in self._journals:
            self._journals[key] = Attempt(self._store, self._attempt).log_journal(rank)
        self._journals[key].append(text)

    def add_end(self, attempt: int, cause: Cause, failure: Failure | None) -> None:
        self._ends[attempt] = cause, failure

    def add_write(self, write: Callable[[], None]) -> None:
        """Any other record. It may be written more than once."""
        self._writes.append(write)

    def flush_ends(self) -> None:
        for attempt, end in list(self._ends.items()):
            Attempt(self._store, attempt).end(*end)
            self._ends.pop(attempt, None)

    def flush(self) -> None:
        current = self._attempt or 0
        self.flush_ends()
        for (attempt, rank), journal in list(self._journals.items()):
            journal.flush()
            if attempt < current:
                self._journals.pop((attempt, rank), None)
        for write in list(self._writes):
            write()
            with contextlib.suppress(ValueError):
                self._writes.remove(write)
