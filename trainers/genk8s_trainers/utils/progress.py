"""Reporting the progress of long work."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

Progress = Callable[[int, int], None]
"""A callback that takes the amount done by all processes, and the total."""

_EVERY_SECONDS = 10.0


class LoggedProgress:
    def __init__(self, verb: str, noun: str) -> None:
        self._verb, self._noun = verb, noun
        self._last = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() - self._last >= _EVERY_SECONDS:
            self._last = time.monotonic()
            log.info("%s %d of %d %s (%d%%)", self._verb, done, total, self._noun, 100 * done // total)
