"""A reference batch of ADM's evaluator: an .npz of real images, of their Inception statistics, or of both."""

import zipfile
import zlib

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import fetch
from genk8s_trainers.scoring.distances import Gaussian
from genk8s_trainers.scoring.inception import POOL_WIDTH, SPATIAL_WIDTH

_STATISTICS = {"pool": ("mu", "sigma", POOL_WIDTH), "spatial": ("mu_s", "sigma_s", SPATIAL_WIDTH)}
_ADVICE = "Give an .npz such as VIRTUAL_imagenet256_labeled.npz, with uint8 images as arr_0, or with mu and sigma."


class Reference:
    """As a data set, it gives the images."""

    def __init__(self, location: str) -> None:
        names = {"arr_0", *(name for mean, covariance, _ in _STATISTICS.values() for name in (mean, covariance))}
        try:
            with fetch(location).open("rb") as stream, np.lib.npyio.NpzFile(stream) as file:
                self._arrays = {name: np.asarray(file[name]) for name in names.intersection(file.files)}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error):
            raise UserError(f"{location} is not a whole .npz file of numbers. {_ADVICE}") from None
        self._pixels = self._arrays.pop("arr_0", np.zeros((0, 1, 1, 3), np.uint8))
        if self._pixels.dtype != np.uint8 or self._pixels.shape[3:] != (3,):
            raise UserError(f"arr_0 of {location} is {self._pixels.dtype} {list(self._pixels.shape)}. {_ADVICE}")
        for mean, covariance, width in _STATISTICS.values():
            shapes = [self._arrays[name].shape for name in (mean, covariance) if name in self._arrays]
            if shapes and shapes != [(width,), (width, width)]:
                raise UserError(f"{mean} and {covariance} of {location} are not those of {width} features. {_ADVICE}")
        self.stated = {kind for kind, (mean, _, _) in _STATISTICS.items() if mean in self._arrays}
        """The kinds of features whose statistics the file holds."""
        if not (len(self) or "pool" in self.stated):
            raise UserError(f"{location} holds neither images nor statistics. {_ADVICE}")

    def __len__(self) -> int:
        return len(self._pixels)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> dict[str, Tensor]:
        return {"pixels": torch.from_numpy(self._pixels[indices])}

    def statistics(self, kind: str) -> Gaussian:
        return Gaussian.of(*(torch.from_numpy(self._arrays[name]) for name in _STATISTICS[kind][:2]))
