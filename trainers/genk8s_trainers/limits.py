"""Limits on what a command may ask of a machine, and that the system sets on a process."""

import contextlib
import os
import resource

from genk8s_trainers.errors import UserError

MOST_SAMPLES = 10_000_000
"""Far above real use. It catches a slip before that fills a disk."""
_ENOUGH_OPEN_FILES = 2**16
_PROCESSES_ALWAYS_ALLOWED = 32


def check_process_count(count: int) -> None:
    if count > (most := max(_PROCESSES_ALWAYS_ALLOWED, os.cpu_count() or 1)):
        raise UserError(f"{count} processes are too many for this machine. Lower --procs to {most} or fewer.")


def allow_many_open_files() -> None:
    """Each rank has a few sockets to every other, which outgrows the usual 1,024 at some 300 ranks."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _ENOUGH_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _ENOUGH_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
