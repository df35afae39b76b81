"""An attempt's history and progress, while they are in a rank's memory."""

import collections
import json
import threading
from concurrent.futures import Future
from typing import Any

from genk8s_trainers.runs.attempts import Attempt, AttemptProgress
from genk8s_trainers.runs.journal import MOST_UNWRITTEN_LINES, Journal
from genk8s_trainers.store import Store


class AttemptLog:
    """Rows may come before the attempt has its number. Any thread may use it."""

    def __init__(self, store: Store, number: Future[int]) -> None:
        self.number = number
        self.progress = AttemptProgress()
        self._store = store
        self._rows: collections.deque[dict[str, Any]] = collections.deque(maxlen=MOST_UNWRITTEN_LINES)
        self._history: Journal | None = None
        self._rows_lock, self._store_lock = threading.Lock(), threading.Lock()

    def add(self, row: dict[str, Any]) -> None:
        self._rows.append(row)
        if self.number.done():
            self._numbered_history()

    def store(self, may_be_superseded: bool = False) -> None:
        """Call it only once the attempt has its number."""
        attempt = Attempt(self._store, self.number.result())
        with self._store_lock:
            if not may_be_superseded:
                attempt.check_current()
            self._numbered_history().flush()
            attempt.write_progress(self.progress)

    def _numbered_history(self) -> Journal:
        with self._rows_lock:
            number = self.number.result()
            self._history = self._history or Attempt(self._store, number).history_journal()
            while self._rows:
                self._history.append(json.dumps(self._rows.popleft() | {"attempt": number}))
            return self._history
