"""A tokenizer with no network: each square of pixels becomes the nearest entry of a k-means codebook.

Pixels and entries are whole numbers, so every distance is exact and no thread count or device changes a code.
"""

from typing import Self

import torch
from torch import Tensor

from genk8s_trainers.networks.tokenizers.base import Tokenizer, nearest, resized

_FIT_PATCHES = 30_000
_FIT_ROUNDS = 12


class PatchTokenizer(Tokenizer):
    name = "patches"
    patches: Tensor

    def __init__(self, vocab_size: int, stride: int) -> None:
        super().__init__()
        self.vocab_size, self.stride = vocab_size, stride
        self.register_buffer("patches", torch.zeros(vocab_size, stride, stride, 3, dtype=torch.uint8))

    @classmethod
    def fit(cls, pixels: Tensor, vocab_size: int, stride: int) -> Self:
        """Find a codebook for these images by k-means++ and Lloyd's algorithm."""
        generator = torch.Generator().manual_seed(0)
        points = _cut(pixels, stride).flatten(0, 2)
        points = points[torch.randperm(len(points), generator=generator)[:_FIT_PATCHES]].double()
        centres = _spread_out(points, vocab_size, generator)
        for _ in range(_FIT_ROUNDS):
            owners = nearest(points, centres)
            counts = torch.bincount(owners, minlength=vocab_size)[:, None]
            sums = torch.zeros_like(centres).index_add_(0, owners, points)
            centres = torch.where(counts > 0, (sums / counts).round(), centres)
        tokenizer = cls(vocab_size, stride)
        tokenizer.patches.copy_(centres.view_as(tokenizer.patches))
        return tokenizer

    def encode(self, pixels: Tensor) -> Tensor:
        return nearest(_cut(pixels, self.stride), self.patches.flatten(1).double())

    def decode(self, codes: Tensor, size: int | None = None) -> Tensor:
        images = self.patches[codes].transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        return resized(images.float(), size).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def _cut(pixels: Tensor, stride: int) -> Tensor:
    squares = torch.unflatten(torch.unflatten(pixels, 2, (-1, stride)), 1, (-1, stride))
    return squares.transpose(2, 3).flatten(3)


def _spread_out(points: Tensor, count: int, generator: torch.Generator) -> Tensor:
    lengths = points.square().sum(1)
    centres = [points[0]]
    distances = torch.full_like(lengths, torch.inf)
    while len(centres) < count:
        distances = distances.minimum(lengths - 2 * (points @ centres[-1]) + centres[-1].square().sum())
        # The 1e-9 keeps the weights valid when the images have fewer distinct patches than the codebook has entries.
        centres.append(points[torch.multinomial(distances + 1e-9, 1, generator=generator)[0]])
    return torch.stack(centres)
