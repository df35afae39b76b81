"""One of a user's files, which may be on disk, in an archive or in a bucket."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

MAX_FILE_BYTES = 2**30
_THREADS, _FILES_AT_ONCE = 16, 1024


class BrokenItem(Exception):
    """A file that cannot be used. The message is the reason, such as `it is cut short`."""


@dataclasses.dataclass(slots=True)
class SourceFile:
    name: str
    """The path below the source, with `/`."""
    size: int
    version: str
    """A token that changes with the content, such as an ETag or a modification time."""
    read_range: Callable[[int, int], bytes]
    """Reads the bytes at a start and of a length. It may be called from several threads."""
    remote: bool = False
    within: int = 0
    """For a member of an archive, how many of the name's last parts lie inside it."""

    @property
    def suffix(self) -> str:
        # This is what splitext gives, but faster, which counts for a million files.
        stem, dot, extension = self.name.rpartition("/")[2].lstrip(".").rpartition(".")
        return dot + extension.lower() if stem else ""

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise BrokenItem(f"it is over {MAX_FILE_BYTES // 2**30} GiB")
        return self.read_range(0, self.size)


def unreadable(reason: str) -> Callable[[int, int], bytes]:
    """A `read_range` for a file that is known to be broken."""

    def refuse(start: int, length: int) -> bytes:
        raise BrokenItem(reason)

    return refuse


def for_each(read: Callable[[SourceFile], T], files: Sequence[SourceFile]) -> list[T]:
    """Read many files, several at once if they are in a bucket."""
    if not any(file.remote for file in files):
        return list(map(read, files))
    results: list[T] = []
    with ThreadPoolExecutor(_THREADS) as pool:
        for first in range(0, len(files), _FILES_AT_ONCE):
            results += pool.map(read, files[first : first + _FILES_AT_ONCE])
    return results


def spread(values: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` of the values, evenly spaced."""
    return values[:: max(1, -(-len(values) // count))]
