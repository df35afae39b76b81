"""Between uint8 pixels [batch, height, width, 3] and a network's images [batch, 3, height, width] in [-1, 1]."""

from torch import Tensor


def as_images(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def as_pixels(images: Tensor) -> Tensor:
    return ((images + 1) * 127.5).round().clamp(0, 255).byte().permute(0, 2, 3, 1)
