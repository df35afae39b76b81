"""Between uint8 pixels [batch, height, width, 3] and a network's images [batch, 3, height, width] in [-1, 1]."""

import torch
from torch import Tensor


def as_images(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def as_pixels(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def blank_pixels(side: int) -> Tensor:
    """One black image, as a data set would give it."""
    return torch.zeros(side, side, 3, dtype=torch.uint8)
