"""What Linux's /proc says of a script's processes. Where there is no /proc, nothing is found."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

_PROC = Path("/proc")


def descendants(roots: Iterable[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in _PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.name))
    found = [child for root in roots for child in children.pop(root, ())]
    for pid in found:
        found += children.pop(pid, ())
    return found


def is_exiting(pid: int) -> bool:
    """Whether the process has lost its files, which happens some time before its parent learns of its end."""
    return (_PROC / "self").exists() and not _descriptors(pid)


def open_for_writing(pids: Iterable[int], folder: Path) -> dict[str, bool]:
    """The files below `folder` that these processes may write to, each with whether it was opened for appending."""
    found, prefix = {}, f"{folder}/"
    for pid in pids:
        for descriptor in _descriptors(pid):
            with contextlib.suppress(OSError, IndexError):
                if (path := str(descriptor.readlink())).startswith(prefix):
                    info = (_PROC / str(pid) / "fdinfo" / descriptor.name).read_text()
                    flags = int(info.partition("flags:")[2].split()[0], 8)
                    if flags & (os.O_WRONLY | os.O_RDWR) and not path.endswith(" (deleted)"):
                        found[path.removeprefix(prefix)] = bool(flags & os.O_APPEND)
    return found


def _descriptors(pid: int) -> list[Path]:
    try:
        return list((_PROC / str(pid) / "fd").iterdir())
    except OSError:
        return []
