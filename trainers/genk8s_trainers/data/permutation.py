"""Random orders that stay the same in every release. NumPy does not promise that of its generators."""

import numpy as np
import xxhash
from numpy.typing import NDArray


def random_keys(count: int, *seed: object) -> NDArray[np.uint64]:
    """Distinct numbers from SplitMix64, so any sort puts them in the same order."""
    keys = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    keys += np.uint64(xxhash.xxh3_64_intdigest("/".join(map(str, seed)).encode()))
    keys = (keys ^ (keys >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(keys ^ (keys >> np.uint64(31)))


def permutation(count: int, *seed: object) -> NDArray[np.int64]:
    return np.argsort(random_keys(count, *seed)).astype(np.int64)
