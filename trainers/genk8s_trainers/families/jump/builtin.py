"""Built-in data: the original's synthetic distributions, with the very same values, and scikit-learn's digits."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats

from genk8s_trainers.data.images.builtin import package_folder
from genk8s_trainers.families.jump.data_config import SyntheticConfig
from genk8s_trainers.families.jump.sources.table import Table

Values = NDArray[np.float64]

_SHAPES = {"bnb": (1.5, 1.5), "dbeta": (2.0, 2.0), "beta": (0.5, 0.5), "gamma": (1.0, 0.1)}


def builtin_table(name: str, settings: SyntheticConfig) -> Table:
    if name == "digits":
        # How many pixels are set in each 4x4 block of 1,797 handwritten digits (Alpaydin and Kaynak, CC BY 4.0).
        counts = np.loadtxt(package_folder("sklearn") / "datasets/data/digits.csv.gz", delimiter=",")[:, :-1]
        return Table(sparse.csr_array(counts), [f"pixel_{row}_{column}" for row in range(8) for column in range(8)])
    values = draw(name, settings).reshape(settings.size, -1)
    return Table(sparse.csr_array(values), [name] if values.shape[1] == 1 else [])


def draw(name: str, settings: SyntheticConfig) -> Values:
    size, seed = settings.size, settings.seed
    if name in ("poisson", "nbinom"):
        (sizes,) = stats.multinomial.rvs(size, settings.weights(name), size=1, random_state=seed)
        parts = zip(_components(name, settings), sizes, strict=True)
        values = np.concatenate([component.rvs(count, random_state=seed + 1) for component, count in parts])
    elif name == "cat":
        values = stats.multinomial.rvs(1, settings.weights(name), size=size, random_state=seed)
    else:
        values = _base(name, settings).rvs(size, random_state=seed)
        if name == "bnb":
            values = stats.nbinom.rvs(settings.n, values, random_state=seed + 1)
        values = np.round(settings.k * values) if name == "dbeta" else np.abs(values) if name == "fstudent" else values
    values = np.atleast_1d(values).astype(np.float64)
    np.random.RandomState(seed).shuffle(values)
    return np.asarray(values)


def density(name: str, settings: SyntheticConfig) -> Callable[[Values], Values] | None:
    """The true density of a scalar distribution, or its mass if its values are whole."""
    if name in ("digits", "cat"):
        return None
    if name in ("poisson", "nbinom"):
        parts = list(zip(_components(name, settings), settings.weights(name), strict=True))
        return lambda x: np.sum([weight * component.pmf(x) for component, weight in parts], axis=0)
    base = _base(name, settings)
    if name == "bnb":
        return lambda x: stats.betanbinom.pmf(x, settings.n, *base.args)
    if name == "dbeta":
        return lambda x: base.cdf((x + 0.5) / settings.k) - base.cdf((x - 0.5) / settings.k)
    return lambda x: base.pdf(x) * (2 if name == "fstudent" else 1)


def _components(name: str, settings: SyntheticConfig) -> list[Any]:
    if name == "poisson":
        return [stats.poisson(mean) for mean in settings.mus]
    return [stats.nbinom(n, p) for n, p in zip(settings.ns, settings.ps, strict=True)]


def _base(name: str, settings: SyntheticConfig) -> Any:
    if name in _SHAPES:
        a, b = settings.a or _SHAPES[name][0], settings.b or _SHAPES[name][1]
        return stats.gamma(a, scale=1 / b) if name == "gamma" else stats.beta(a, b)
    if name == "fcauchy":
        return stats.foldcauchy(settings.c)
    return stats.t(settings.df) if name == "fstudent" else stats.norm(settings.loc, settings.scale)
