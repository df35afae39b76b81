"""Dealing out pieces of work whose results every process needs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from genk8s_trainers.distributed.world import World
from genk8s_trainers.store import Store
from genk8s_trainers.store.work_queue import share_out

MOST_PARTS = 256

Work = Callable[[int], bytes]


class Sharing(Protocol):
    def map(self, name: str, count: int, work: Work) -> list[bytes]:
        """`work(0)` to `work(count - 1)`, each done by some process. All of them make the same calls."""
        ...


class RankFailedError(Exception):
    """Raised on all ranks at once, with the message of the first on which the shared work failed."""


def agree(world: World, error: str | None = None) -> None:
    """A rank that fails calls this with its error, and so meets the others wherever they call it next."""
    if first := next(filter(None, world.gather(error)), None):
        raise RankFailedError(first)


class OverRanks:
    """For the ranks of a run, which live and die together."""

    def __init__(self, world: World) -> None:
        self._world = world

    def map(self, name: str, count: int, work: Work) -> list[bytes]:
        world = self._world
        own = _packed([work(number) for number in range(world.rank, count, world.size)])
        agree(world)
        results = [b""] * count
        for rank in range(min(world.size, count)):
            results[rank :: world.size] = _unpacked(world.broadcast(own, rank))
        return results


class ThroughStore:
    """For processes that may come and go."""

    def __init__(self, store: Store, prefix: str, before_part: Callable[[], None]) -> None:
        self._store, self._prefix, self._before_part = store, prefix, before_part

    def map(self, name: str, count: int, work: Work) -> list[bytes]:
        parts = even_ranges(count, MOST_PARTS)

        def do(part: int) -> bytes:
            self._before_part()
            return _packed([work(number) for number in parts[part]])

        done = dict(share_out(self._store, f"{self._prefix}{name}/", len(parts), do))
        return [result for part in sorted(done) for result in _unpacked(done[part])]


def even_ranges(count: int, most: int) -> list[range]:
    """`range(count)` in at most `most` pieces, none of them empty."""
    pieces = min(count, most)
    edges = [count * piece // pieces for piece in range(pieces)]
    return [range(start, end) for start, end in itertools.pairwise([*edges, count])]


def _packed(results: Sequence[bytes]) -> bytes:
    return b"".join(len(result).to_bytes(8, "little") + result for result in results)


def _unpacked(content: bytes) -> Iterator[bytes]:
    end = 0
    while end < len(content):
        start = end + 8
        end = start + int.from_bytes(content[end:start], "little")
        yield content[start:end]
