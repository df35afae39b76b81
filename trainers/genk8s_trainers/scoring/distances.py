"""Comparing two sets of features, each [count, width]."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

NEIGHBOUR = 3
FEWEST = NEIGHBOUR + 1
"""The smallest set that can be scored."""
_BLOCK_DISTANCES = 2**24


class Gaussian(NamedTuple):
    mean: Tensor
    factor: Tensor
    """A matrix A for which AᵀA is the covariance."""

    @classmethod
    def fitted(cls, features: Tensor) -> "Gaussian":
        """With the unbiased covariance."""
        features = features.double()
        mean = features.mean(0)
        return cls(mean, torch.linalg.qr(features - mean, mode="r").R / (len(features) - 1) ** 0.5)

    @classmethod
    def of(cls, mean: Tensor, covariance: Tensor) -> "Gaussian":
        variances, axes = torch.linalg.eigh(covariance.double())
        return cls(mean.double(), (axes * variances.clamp(min=0).sqrt()).T)


def frechet_distance(first: Tensor | Gaussian, second: Tensor) -> float:
    """Return the Fréchet distance of Gaussians that are fitted to the sets (Heusel et al., 2017)."""
    mean_a, factor_a = (
        each.to(second.device) for each in (first if isinstance(first, Gaussian) else Gaussian.fitted(first))
    )
    mean_b, factor_b = Gaussian.fitted(second)
    # The trace of the root of AᵀA·BᵀB is the sum of the singular values of ABᵀ. Unlike a matrix root, that stays real
    # and exact when there are fewer images than features.
    shared = torch.linalg.svdvals(factor_a @ factor_b.T).sum()
    distance = (mean_a - mean_b).square().sum() + factor_a.square().sum() + factor_b.square().sum() - 2 * shared
    return max(float(distance), 0.0)


def inception_score(logits: Tensor, chunk: int = 5000) -> float:
    """Average exp of the mean KL from an image's classes to its chunk's over the chunks (Salimans et al., 2016)."""
    # The images may be sorted by class, which would make each chunk look less varied than the whole.
    order = torch.randperm(len(logits), generator=torch.Generator().manual_seed(0)).to(logits.device)
    chunks = logits[order].double().softmax(1).tensor_split(max(1, len(logits) // chunk))
    return statistics.fmean(float((p.xlogy(p) - p.xlogy(p.mean(0))).sum(1).mean().exp()) for p in chunks)


def coverage(points: Tensor, by: Tensor) -> float:
    """Return the share of `points` that lie on the manifold of `by` (Kynkäänniemi et al., 2019).

    The manifold is the union of balls around each point of `by` that reach its third nearest neighbour. Precision is
    the coverage of generated images by real ones, and recall the reverse.
    """
    points, by = points.double(), by.double()
    # Each point is its own nearest neighbour.
    radii = torch.cat([block.topk(NEIGHBOUR + 1, largest=False).values[:, -1] for block in _distances(by, by)])
    # Equal images must count as inside a ball of radius 0, whatever the rounding.
    radii += 1e-6 * by.norm(dim=1)
    return sum(int((block <= radii).any(1).sum()) for block in _distances(points, by)) / len(points)


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    """Yield the distances in blocks of rows, as all distances between 50,000 images would take 20 GB."""
    return (torch.cdist(block, columns) for block in rows.split(max(1, _BLOCK_DISTANCES // len(columns))))
