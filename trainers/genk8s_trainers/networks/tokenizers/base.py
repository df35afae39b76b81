"""What every image tokenizer offers."""

import itertools
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DISTANCES_AT_ONCE = 2**24


class Tokenizer(nn.Module, ABC):
    """Turns 8-bit RGB images into grids of codes and back. Each kind keeps its own pixel range to itself."""

    name: str
    vocab_size: int
    stride: int
    """The side of the square of pixels that one code stands for."""

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device

    @abstractmethod
    def encode(self, pixels: Tensor) -> Tensor:
        """uint8 [batch, height, width, 3] to int64 [batch, height / stride, width / stride]."""

    @abstractmethod
    def decode(self, codes: Tensor, size: int | None = None) -> Tensor:
        """Turn codes back into uint8 pixels, with the short side resized to `size` if that is given."""


def resized(images: Tensor, short_side: int | None) -> Tensor:
    """Resize [batch, 3, height, width] bicubically. Antialiasing is off, as it was for the published scores."""
    sides = images.shape[2:]
    if short_side is None or short_side == min(sides):
        return images
    return F.interpolate(images, [round(side * short_side / min(sides)) for side in sides], mode="bicubic")


@torch.no_grad()
def nearest(vectors: Tensor, codebook: Tensor) -> Tensor:
    """For each vector along the last axis, the index of the nearest row of the codebook."""
    rows = vectors.flatten(0, -2).to(codebook.dtype)
    lengths = codebook.square().sum(1)
    # Half precision cannot tell close codes apart.
    with torch.autocast(vectors.device.type, enabled=False):
        found = [
            torch.addmm(lengths, chunk, codebook.T, alpha=-2).argmin(1)
            for chunk in rows.split(max(1, _DISTANCES_AT_ONCE // len(codebook)))
        ]
    return torch.cat(found).view(vectors.shape[:-1])
