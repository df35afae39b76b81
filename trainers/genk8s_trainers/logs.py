"""Log lines of the launcher, the rendezvous and the workers."""

import logging
import sys
import time

from genk8s_trainers.runs.records import without_secrets


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return without_secrets(f"{time.strftime('%H:%M:%S')} {level}{super().format(record)}")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def say(line: str) -> None:
    """Print a line. A reader that has gone, as after `| head`, must not end a run."""
    try:
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(f"{line}\n".encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except (OSError, ValueError):
        pass


def log_to_stdout(warnings_only: bool = False) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter())
    logger = logging.getLogger("genk8s_trainers")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.WARNING if warnings_only else logging.INFO)
