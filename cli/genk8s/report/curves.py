"""The geometry of a line chart, with a bounded number of points however long the runs are."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

WIDTH, HEIGHT = 360, 200
LEFT, RIGHT, TOP, BOTTOM = 48, 344, 8, 178
_COLUMNS = 150
_LOG_SCALE_FROM = 50
"""Values that span more than this factor get a logarithmic axis."""

_MOST_BUCKETS = 8 * _COLUMNS


@dataclasses.dataclass
class Bucket:
    """The values that were logged at neighbouring steps."""

    count: int = 0
    step_sum: int = 0
    finite: int = 0
    total: float = 0.0
    low: float = math.inf
    high: float = -math.inf

    def merge(self, other: "Bucket") -> "Bucket":
        self.count, self.step_sum = self.count + other.count, self.step_sum + other.step_sum
        self.finite, self.total = self.finite + other.finite, self.total + other.total
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        return self


class Series:
    """One scalar of one run. Its buckets grow wider as steps are added, so its memory is bounded."""

    def __init__(self) -> None:
        self.buckets: dict[int, Bucket] = {}
        self.last_step = 0
        self._width = 1

    def add(self, step: int, value: float | None) -> None:
        """Add a logged value. None stands for NaN or infinity."""
        one = Bucket(1, step) if value is None else Bucket(1, step, 1, value, value, value)
        self.buckets.setdefault(step // self._width, Bucket()).merge(one)
        self.last_step = max(self.last_step, step)
        if len(self.buckets) > _MOST_BUCKETS:
            narrow, self.buckets, self._width = self.buckets, {}, 2 * self._width
            for number, bucket in narrow.items():
                self.buckets.setdefault(number // 2, Bucket()).merge(bucket)


@dataclasses.dataclass
class Line:
    run: int
    path: str
    band: str
    """The range of the values that each point of the path averages, so that a spike stays visible."""
    dots: list[tuple[float, float]]
    gaps: list[float]
    """The x positions at which values were not finite."""


@dataclasses.dataclass
class Chart:
    title: str
    is_logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]


def chart(title: str, series: Sequence[Series]) -> Chart:
    last_step = max(1, *(of_run.last_step for of_run in series))
    buckets = (bucket for of_run in series for bucket in of_run.buckets.values() if bucket.finite)
    values = [value for bucket in buckets for value in (bucket.low, bucket.high)] or [0.0]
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
        [_line(run, of_run, last_step, x, y) for run, of_run in enumerate(series) if of_run.buckets],
    )


def _line(run: int, series: Series, last_step: int, x: Callable[[float], float], y: Callable[[float], float]) -> Line:
    means, lows, highs, gaps = [], [], [], []
    buckets = (bucket for _, bucket in sorted(series.buckets.items()))
    for _, group in itertools.groupby(buckets, lambda b: b.step_sum // b.count * _COLUMNS // (last_step + 1)):
        column = functools.reduce(Bucket.merge, group, Bucket())
        place = x(column.step_sum / column.count)
        if column.finite < column.count:
            gaps.append(place)
        if column.finite:
            means.append((place, y(column.total / column.finite)))
            lows.append((place, y(column.low)))
            highs.append((place, y(column.high)))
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
