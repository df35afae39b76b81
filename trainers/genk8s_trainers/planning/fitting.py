"""The largest micro-batch that fits a device. Each size that is tried costs a rehearsed step, so few are."""

from collections.abc import Callable

_MOST_INTERPOLATIONS = 5
_LEAST_SLOPE = 1e-9


def largest_fitting(peak_of: Callable[[int], float], room: float, first: int, most: int) -> int:
    """The largest size from 1 to `most` whose peak is at most `room`, or 0. The search begins at `first`."""
    fits, too_large, size = 0, most + 1, min(first, most)
    # Memory is close to linear in the size, so the line through the last two tries leads to the next.
    tries = [(0, 0.0)]
    while True:
        tries.append((size, peak := peak_of(size)))
        fits, too_large = (size, too_large) if peak <= room else (fits, size)
        if too_large - fits == 1:
            return fits
        slope = (peak - tries[-2][1]) / (size - tries[-2][0])
        if len(tries) > _MOST_INTERPOLATIONS:
            guess = (fits + too_large) / 2
        else:
            guess = size + (room - peak) / max(slope, _LEAST_SLOPE)
        size = int(min(max(guess, fits + 1), too_large - 1))
