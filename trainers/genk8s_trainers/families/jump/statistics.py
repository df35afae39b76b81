"""How far drawn rows are from real ones. W1 is the area between two distribution functions."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.stats import wasserstein_distance

from genk8s_trainers.families.jump.metadata import RATINGS, TABLE
from genk8s_trainers.families.jump.sources.table import Matrix

Values = NDArray[np.float64]

_MOST_COLUMNS = 512


def shares_not_zero(rows: Matrix) -> Values:
    return np.asarray((rows != 0).sum(axis=1) / rows.shape[1])


def sums(rows: Matrix, axis: int) -> Values:
    return np.asarray(rows.astype(np.float64).sum(axis=axis))


def compared(name: str, real: Values, drawn: Values, split: str = "train") -> dict[str, float]:
    """Return the W1 distance and both means, under the original's metric names."""
    return {
        f"emd_{name}{_suffix(split)}": float(wasserstein_distance(real, drawn)),
        f"avg_{name}_{split}": float(real.mean()),
        f"avg_{name}_gen": float(drawn.mean()),
    }


def statistics(form: str, real: Matrix, drawn: Matrix, split: str = "train") -> dict[str, float]:
    (count, width), scores = real.shape, {}
    if form == TABLE:
        chosen = np.linspace(0, width - 1, min(width, _MOST_COLUMNS)).astype(int)
        distances = map(wasserstein_distance, _columns(real, chosen), _columns(drawn, chosen))
        scores[f"w1{_suffix(split)}"] = float(np.mean(list(distances)))
    # Scale the samples' column totals to the number of real rows, so that the two can be compared.
    real_totals, drawn_totals = sums(real, 0), sums(drawn, 0) * count / drawn.shape[0]
    if total := np.abs(real_totals).sum():
        scores[f"mean_gap{_suffix(split)}"] = float(np.abs(drawn_totals - real_totals).sum() / total)
    scores |= compared("spst", shares_not_zero(real), shares_not_zero(drawn), split)
    if form == RATINGS:
        scores |= compared("deg", real_totals, drawn_totals, split)
    elif width > 1:
        scores |= compared("len", sums(real, 1), sums(drawn, 1), split)
    return scores


def _columns(rows: Matrix, chosen: NDArray[np.int64]) -> Iterator[Values]:
    by_column = rows.tocsc()
    return (by_column[:, [column]].toarray().ravel() for column in chosen)


def _suffix(split: str) -> str:
    return "" if split == "train" else f"_{split}"
