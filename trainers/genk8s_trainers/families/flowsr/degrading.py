"""From a clean image to the start of the flow. Images are [batch, 3, height, width] in [-1, 1]."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from genk8s_trainers.families.flowsr.config import RestorationConfig

_UPSIDE_DOWN_SHARE = 0.12


def mirrored(images: Tensor, across: Tensor, down: Tensor, down_draw: Tensor) -> Tensor:
    """Flip images at random. `across` and `down` are a coin toss for each image, and `down_draw` is uniform."""
    images = torch.where(across.view(-1, 1, 1, 1), images.flip(3), images)
    return torch.where((down & (down_draw < _UPSIDE_DOWN_SHARE)).view(-1, 1, 1, 1), images.flip(2), images)


def padded(images: Tensor, multiple: int) -> Tensor:
    """Repeat the last row and column until both sides are multiples of `multiple`."""
    rows, columns = (-side % multiple for side in images.shape[2:])
    return F.pad(images, (0, columns, 0, rows), "replicate") if rows or columns else images


def resized(images: Tensor, size: list[int], mode: str) -> Tensor:
    # With antialiasing, torch uses Pillow's bicubic kernel, so the flag matters when enlarging too.
    return F.interpolate(images, size, mode=mode, antialias=mode != "nearest")


def shrunk(images: Tensor, ir: RestorationConfig) -> Tensor:
    if ir.scale == 1:
        return images
    images = padded(images, ir.scale)
    if ir.degradation == "sr_avp":
        return F.avg_pool2d(images, ir.scale)
    return resized(images, [side // ir.scale for side in images.shape[2:]], ir.mode)


def enlarged(small: Tensor, ir: RestorationConfig, mode: str | None = None) -> Tensor:
    """Enlarge with the filter that makes the network's condition, or with `mode` if that is given."""
    if ir.scale == 1:
        return small
    size = [side * ir.scale for side in small.shape[2:]]
    if ir.degradation == "realsr" and mode is None:
        # The original takes torch's own bicubic kernel for this degradation.
        return F.interpolate(small, size, mode="bicubic")
    return resized(small, size, mode or ("nearest" if ir.degradation == "sr_avp" else ir.mode))


def perturbed(condition: Tensor, noise: Tensor, ir: RestorationConfig) -> Tensor:
    """Return the start of the flow, sqrt(1 - sigma_p²) condition + sigma_p noise."""
    return math.sqrt(1 - ir.sigma_pertubation**2) * condition + ir.sigma_pertubation * noise
