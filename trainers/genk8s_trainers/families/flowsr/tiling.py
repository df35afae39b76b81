"""Cutting a large result into overlapping tiles, by halving its sides again and again."""

import dataclasses
import itertools
from collections.abc import Iterator


@dataclasses.dataclass(frozen=True)
class Span:
    """A tile along one axis: the pixels that the network sees, and those of them that the result keeps."""

    seen: slice
    kept: slice

    @property
    def length(self) -> int:
        return int(self.seen.stop - self.seen.start)

    @property
    def kept_of_seen(self) -> slice:
        return slice(self.kept.start - self.seen.start, self.kept.stop - self.seen.start)

    def halves(self, overlap: int) -> list["Span"]:
        start, stop, kept = self.seen.start, self.seen.stop, self.kept
        length, middle = (self.length // 2 // overlap + 1) * overlap, start + self.length // 2
        if length >= self.length:
            return [self]
        first = Span(slice(start, start + length), slice(kept.start, min(middle, kept.stop)))
        second = Span(slice(stop - length, stop), slice(max(middle, kept.start), kept.stop))
        return [half for half in (first, second) if half.kept.start < half.kept.stop]


def tiles(height: int, width: int, side: int, overlap: int) -> Iterator[tuple[Span, Span]]:
    """Return each tile's row and column spans. Their kept parts cover every pixel exactly once."""
    rows, columns = (Span(slice(0, length), slice(0, length)) for length in (height, width))
    is_small = _area(rows, columns, overlap) <= side**2
    return iter([(rows, columns)]) if is_small else _quarters(rows, columns, side, overlap)


def _area(rows: Span, columns: Span, overlap: int) -> int:
    """A thin tile counts for more than its pixels, as the network pads it."""
    return max(rows.length, overlap) * max(columns.length, overlap)


def _quarters(rows: Span, columns: Span, side: int, overlap: int) -> Iterator[tuple[Span, Span]]:
    for tile in itertools.product(rows.halves(overlap), columns.halves(overlap)):
        if _area(rows, columns, overlap) <= 4 * side**2 or tile == (rows, columns):
            yield tile
        else:
            yield from _quarters(*tile, side, overlap)
