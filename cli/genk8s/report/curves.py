"""A score's curve, with a bounded number of points however long the run is."""

import dataclasses
import math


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

    def point(self) -> list[float | None]:
        """The step and the mean, and the extremes if they differ from it, so that a spike stays visible."""
        step = round(self.step_sum / self.count)
        if not self.finite:
            return [step, None]
        mean = min(max(self.total / self.finite, self.low), self.high)
        return [step, *map(_short, (mean,) if self.low == self.high else (mean, self.low, self.high))]


class Series:
    """One score of one run. Its buckets grow wider as steps are added, so its memory is bounded."""

    def __init__(self, most_points: int) -> None:
        self.count = self.last_step = 0
        self.last_value: float | None = None
        self._buckets: dict[int, Bucket] = {}
        self._most_points, self._width = most_points, 1

    def add(self, step: int, value: float | None) -> None:
        """Add the values in step order. None stands for NaN or infinity."""
        one = Bucket(1, step) if value is None else Bucket(1, step, 1, value, value, value)
        self._buckets.setdefault(step // self._width, Bucket()).merge(one)
        self.count, self.last_step, self.last_value = self.count + 1, step, value
        while len(self._buckets) > self._most_points:
            narrow, self._buckets, self._width = self._buckets, {}, 2 * self._width
            for number, bucket in narrow.items():
                self._buckets.setdefault(number // 2, Bucket()).merge(bucket)

    def to_json(self) -> dict[str, list[list[float | None]] | list[int]]:
        """Its points, and as `gaps` the steps near which values were not finite."""
        buckets = [bucket for _, bucket in sorted(self._buckets.items())]
        gaps = [round(bucket.step_sum / bucket.count) for bucket in buckets if bucket.finite < bucket.count]
        return {"points": [bucket.point() for bucket in buckets], "gaps": gaps}


def _short(value: float) -> float:
    short = float(f"{value:.5g}")
    return short if math.isfinite(short) else value
