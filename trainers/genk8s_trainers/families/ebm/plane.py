"""The 2D densities of the original's notebook, and their true compositions."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from genk8s_trainers.engine.task import Batch

Points = NDArray[np.float64]
"""[count, 2]"""

NEAR = 0.05
_CELLS = 400


@dataclasses.dataclass
class Box:
    low: tuple[float, float]
    high: tuple[float, float]

    def draw(self, count: int, rng: np.random.Generator) -> Points:
        return rng.uniform(self.low, self.high, (count, 2))

    def density(self, points: Points) -> NDArray[np.float64]:
        """Return the unnormalised density."""
        return np.asarray(((points >= self.low) & (points <= self.high)).all(1), np.float64)


class Ring:
    deviation = 0.03
    means = 0.5 * np.stack([wave(np.arange(8) * np.pi / 4) for wave in (np.cos, np.sin)], 1)

    def draw(self, count: int, rng: np.random.Generator) -> Points:
        return np.asarray(rng.normal(rng.choice(self.means, count), self.deviation))

    def density(self, points: Points) -> NDArray[np.float64]:
        return np.asarray(np.exp(-np.square((points[:, None] - self.means) / self.deviation).sum(2) / 2).sum(1))


DENSITIES: dict[str, Box | Ring] = {
    "ring": Ring(),
    "bar": Box((-0.2, -1), (0.2, 1)),
    "left": Box((-0.3, -1), (-0.1, 1)),
    "right": Box((0.1, -1), (0.3, 1)),
    "square": Box((-0.7, -0.7), (0.7, 0.7)),
    "centre": Box((-0.3, -0.3), (0.3, 0.3)),
}


@dataclasses.dataclass
class FreshPoints:
    """Draws new points for every batch, so the length only defines how long an epoch is."""

    names: Sequence[str]

    @property
    def fingerprint(self) -> str:
        return " ".join(self.names)

    def __len__(self) -> int:
        return 100_000

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        points = np.stack([DENSITIES[name].draw(len(indices), rng) for name in self.names], 1)
        return {"points": torch.from_numpy(points).float()}


def true_points(names: Sequence[str], operation: str, count: int) -> Points:
    """Sample the true composition with a fixed seed, or return no points if it is empty.

    A negation leaves out the last density's support.
    """
    middles, rng = (np.arange(_CELLS) + 0.5) * 2 / _CELLS - 1, np.random.default_rng(0)
    cells = np.stack(np.meshgrid(middles, middles), 2).reshape(-1, 2)
    masses = np.stack([DENSITIES[name].density(cells) for name in names])
    masses /= masses.sum(1, keepdims=True)
    if operation == "negation":
        mass = masses[:-1].prod(0) * (masses[-1] < 0.01 * masses[-1].max())
    else:
        mass = masses.sum(0) if operation == "mixture" else masses.prod(0)
    if not mass.any():
        return np.empty((0, 2))
    return np.asarray(rng.choice(cells, count, p=mass / mass.sum()) + rng.uniform(-1, 1, (count, 2)) / _CELLS)


def hit_rate(points: Points, names: Sequence[str], operation: str) -> float:
    """Return the share of `points` that lie within `NEAR` of one of 4,000 true points."""
    if not len(truth := torch.from_numpy(true_points(names, operation, 4000))):
        return 0.0
    gaps = torch.cat([torch.cdist(part, truth).amin(1) for part in torch.from_numpy(points).split(1000)])
    return float((gaps < NEAR).double().mean())
