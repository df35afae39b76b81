"""What a process prints: its log lines, and the masking of all its output."""

import collections
import contextlib
import logging
import sys
import time
from typing import TextIO

from genk8s_trainers.secrets import LineMasker, mask

_MOST_WAITING_PIECES = 4096


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        say(mask(f"{time.strftime('%H:%M:%S')} {level}{self.format(record)}"))


class _MaskedWriter:
    """Holds a stream's text back until its line ends or it is flushed, as a secret may be written in pieces."""

    def __init__(self, stream: TextIO) -> None:
        self._write, self._flush, self._mask = stream.write, stream.flush, LineMasker()
        # A deque needs no lock. A forked process or a signal handler could deadlock on one.
        self._waiting: collections.deque[str] = collections.deque()

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            # Click tells a text stream from a binary one by this error.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        end = len(text) if len(self._waiting) > _MOST_WAITING_PIECES else text.rfind("\n") + 1
        if end:
            self._pass_on(text[:end])
        if text[end:]:
            self._waiting.append(text[end:])
        return len(text)

    def flush(self) -> None:
        self._pass_on("")
        self._flush()

    def _pass_on(self, ending: str) -> None:
        pieces = []
        with contextlib.suppress(IndexError):
            while True:
                pieces.append(self._waiting.popleft())
        if text := "".join(pieces) + ending:
            self._write(self._mask(text))


def mask_output() -> None:
    """Mask all that Python code prints in this process from now on, tracebacks included."""
    for stream in (sys.stdout, sys.stderr):
        # The stream is changed in place, because libraries' log handlers already hold it.
        if stream is not None and "write" not in vars(stream):
            writer = _MaskedWriter(stream)
            vars(stream).update(write=writer.write, flush=writer.flush)


def print_verbatim(text: str) -> None:
    """Print without masking, which could corrupt JSON or YAML. The caller must have masked or checked the values."""
    sys.stdout.flush()
    type(sys.stdout).write(sys.stdout, text)


def say(line: str) -> None:
    """Print a line. A reader that has gone, as after `| head`, must not end a run."""
    with contextlib.suppress(OSError, ValueError):
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def log_to_stdout(warnings_only: bool = False) -> None:
    mask_output()
    logger = logging.getLogger("genk8s_trainers")
    logger.handlers, logger.propagate = [_Handler()], False
    logger.setLevel(logging.WARNING if warnings_only else logging.INFO)
