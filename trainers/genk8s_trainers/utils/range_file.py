"""A seekable file over anything that can be read by offset, for libraries that only take file objects."""

import io
from collections.abc import Callable
from typing import Any


class RangeFile(io.RawIOBase):
    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        """`read_range` takes a start and a length, and is never asked for bytes beyond `size`."""
        self._size, self._read_range, self._position = size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        # The inherited method would go through `readinto`, and copy the bytes twice more.
        left = self._size - self._position
        length = left if size < 0 else min(size, left)
        content = self._read_range(self._position, length) if length > 0 else b""
        self._position += len(content)
        return content

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
