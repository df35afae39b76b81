"""The two kinds of data set that a task may return. The engine reads both by the batch."""

import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np
import torch.utils.data
from numpy.typing import NDArray
from torch import Tensor

from genk8s_trainers.data.shapes import check_one_shape
from genk8s_trainers.engine.seeding import seed_cpu
from genk8s_trainers.errors import UserError

# How torch and NumPy refuse to stack arrays.
_UNEQUAL = re.compile("equal size|same shape")


class Dataset(Protocol):
    """A data set that makes whole batches, which is faster than collating where samples lie in one array."""

    def __len__(self) -> int: ...

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Any:
        """These samples, on the CPU. It may run in a loader process, so it must keep no state between calls."""
        ...


class MapStyle(Protocol):
    """A torch `Dataset`, a Hugging Face one or a list."""

    def __getitem__(self, index: int, /) -> Any: ...


class UnusableDataError(UserError):
    """The task returned something that cannot be read by index."""


class Collated:
    """A map-style data set as a `Dataset`."""

    def __init__(self, samples: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._samples, self._collate = samples, collate
        self.fingerprint = getattr(samples, "fingerprint", None)

    def __len__(self) -> int:
        return len(self._samples)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Any:
        return self.seeded_batch(indices, rng.integers(2**63, size=len(indices)).tolist())

    def seeded_batch(self, indices: NDArray[np.int64], seeds: Iterable[int]) -> Any:
        """Each sample has its own seed, so its augmentation does not depend on which others are in the batch."""
        samples = []
        for index, seed in zip(indices.tolist(), seeds, strict=True):
            seed_cpu(seed)
            samples.append(self._samples[index])
        try:
            batch, first = self._collate(samples), samples[0]
        except (UserError, RuntimeError, ValueError) as error:
            if _UNEQUAL.search(str(error)):
                _check_images(samples)
            raise
        # Torch's collation turns tuples into a list of their fields, and a task's `collate` often ends by calling it.
        is_fields = isinstance(batch, list) and isinstance(first, tuple | list) and len(batch) == len(first)
        return tuple(batch) if is_fields and any(isinstance(field, Tensor) for field in batch) else batch


def _check_images(samples: list[Any]) -> None:
    """Raise `UserError` if a field of the samples holds images of different sizes."""
    shapes: dict[str, list[Any]] = {}
    for sample in samples:
        parts = sample if isinstance(sample, tuple | list) else [sample]
        for name, value in sample.items() if isinstance(sample, Mapping) else enumerate(parts):
            if getattr(value, "ndim", 0) > 2:
                shapes.setdefault(f"field {name!r}", []).append(value.shape)
    advice = "Resize and crop each image to one size in the data set's __getitem__, or pad them in collate(samples)."
    for field, found in shapes.items():
        check_one_shape(field, found, advice)


def as_dataset(given: Any, collate: Callable[[list[Any]], Any], hook: str) -> Dataset:
    """What the task's method `hook` returned, in the form that the engine reads."""
    # A Hugging Face data set has a `batch` method with another meaning.
    if callable(getattr(given, "batch", None)) and "batch_size" not in inspect.signature(given.batch).parameters:
        own: Dataset = given
        return own
    returned = f"{hook} returned {type(given).__name__}"
    if isinstance(given, torch.utils.data.DataLoader):
        raise UnusableDataError(f"{returned}. Return its data set instead: the engine shuffles and batches that.")
    if isinstance(given, Mapping) and 0 not in given:
        raise UnusableDataError(f"{returned}. Return one data set instead, such as its 'train' split.")
    is_indexed = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    if is_indexed and not isinstance(given, torch.utils.data.IterableDataset | str):
        return Collated(given, collate)
    why = (
        "which is only iterable, so a resume could not find its place" if hasattr(given, "__iter__") else "no data set"
    )
    raise UnusableDataError(
        f"{returned}, {why}.\nReturn a map-style data set, with __len__ and __getitem__, or a list. "
        "Load a Hugging Face one without streaming=True."
    )
