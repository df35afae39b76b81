"""Cutting what a process prints into lines."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from genk8s_trainers.secrets import LineMasker
from genk8s_trainers.utils.debugger import PROMPT

LINES_KEPT = 200
"""How many of a process's last lines go into the record of its failure."""
_LONGEST_LINE = 2**16
_REDRAW_SECONDS = 5.0


async def masked_lines(reader: asyncio.StreamReader) -> AsyncIterator[str]:
    mask = LineMasker()
    with contextlib.suppress(OSError):
        async for line in _split_lines(reader):
            yield mask(line.decode(errors="replace").rstrip())


async def _split_lines(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """An endless line comes in pieces, and a progress bar that redraws itself comes as a line every few seconds."""
    rest, drawn = b"", time.monotonic()
    while chunk := await reader.read(_LONGEST_LINE):
        *lines, rest = (rest + chunk).split(b"\n")
        if b"\r" in rest and time.monotonic() - drawn >= _REDRAW_SECONDS:
            earlier, _, rest = rest.rpartition(b"\r")
            lines, drawn = [*lines, earlier] if earlier.strip() else lines, time.monotonic()
        if len(rest) >= _LONGEST_LINE or rest.endswith(PROMPT.encode()):
            lines, rest = [*lines, rest], b""
        for line in lines:
            yield _as_shown(line)
    if rest:
        yield _as_shown(rest)


def _as_shown(line: bytes) -> bytes:
    return line.rstrip().rpartition(b"\r")[2]
