"""The geometry of a line chart, with a bounded number of points however long the runs are."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Callable, Sequence

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 48, 344, 8, 178
_COLUMNS = 150
_LOG_SCALE_FROM = 50
"""Values that span more than this factor get a logarithmic axis."""

Points = Sequence[tuple[int, float | None]]
"""Steps with their values; None was not finite."""


@dataclasses.dataclass
class Line:
    run: int
    path: str
    band: str
    """The range of the values that each point of the path averages, so that a spike stays visible."""
    dots: list[tuple[float, float]]
    gaps: list[float]
    """Where values were not finite."""


@dataclasses.dataclass
class Chart:
    title: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def chart(title: str, series: Sequence[Points]) -> Chart:
    last_step = max(1, *(step for points in series for step, _ in points))
    values = [value for points in series for _, value in points if value is not None] or [0.0]
    low, high = min(values), max(values)
    is_logarithmic = low > 0 and high > _LOG_SCALE_FROM * low and title != "lr"
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    warp: Callable[[float], float] = math.log10 if is_logarithmic else float

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (warp(value) - warp(low)) / (warp(high) - warp(low)), 1)

    levels = [10.0**power for power in _ticks(warp(low), warp(high), 1)] if is_logarithmic else _ticks(low, high)
    return Chart(
        title,
        is_logarithmic,
        [(x(step), _step_label(step)) for step in _ticks(0, last_step, 1)],
        [(y(level), f"{level:.4g}") for level in levels],
        [_line(run, points, last_step, x, y) for run, points in enumerate(series) if points],
    )


def _line(run: int, points: Points, last_step: int, x: Callable[[float], float], y: Callable[[float], float]) -> Line:
    means, lows, highs, gaps = [], [], [], []
    for _, group in itertools.groupby(points, lambda point: point[0] * _COLUMNS // (last_step + 1)):
        steps, values = zip(*group, strict=True)
        place, finite = x(statistics.fmean(steps)), [value for value in values if value is not None]
        if len(finite) < len(values):
            gaps.append(place)
        if finite:
            means.append((place, y(statistics.fmean(finite))))
            lows.append((place, y(min(finite))))
            highs.append((place, y(max(finite))))
    return Line(run, _listed(means), _listed([*highs, *reversed(lows)]), means if len(means) < 12 else [], gaps)


def _listed(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _ticks(low: float, high: float, smallest_gap: float = 0.0) -> list[float]:
    """Two to six round numbers between the bounds."""
    rough = max((high - low) / 5, smallest_gap)
    gap = next(g for factor in (1, 2, 5, 10) if (g := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return [number * gap for number in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]


def _step_label(step: float) -> str:
    return f"{step / 1e6:g}M" if step >= 1e6 else f"{step / 1e3:g}k" if step >= 1e4 else f"{step:.0f}"
