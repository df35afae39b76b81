"""One of a user's files, which may be on disk, in an archive or in a bucket."""

import dataclasses
import posixpath
from collections.abc import Callable

MAX_FILE_BYTES = 2**30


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

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1].lower()

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise BrokenItem(f"it is over {MAX_FILE_BYTES // 2**30} GiB")
        return self.read_range(0, self.size)
