"""Upscaling an image that has an alpha channel. The network knows only RGB, so the two are enlarged apart."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor


def colours_of(image: Image.Image) -> Tensor:
    """An RGB or RGBA image's colours, as uint8 [height, width, 3].

    Fully transparent pixels take the colour of visible ones nearby. Their own, often black, would bleed into the edges.
    """
    pixels = torch.from_numpy(np.array(image))
    if image.mode == "RGB":
        return pixels
    planes = pixels.permute(2, 0, 1)[None].float()
    alpha = planes[:, 3:] / 255
    nearby = _spread(planes[:, :3] * alpha, alpha)[0].permute(1, 2, 0).round().byte()
    return pixels[..., :3].where(pixels[..., 3:] > 0, nearby)


def with_alpha_of(small: Image.Image, large: Image.Image) -> Image.Image:
    if small.mode == "RGB":
        return large
    return Image.merge("RGBA", [*large.split(), small.getchannel("A").resize(large.size, Image.Resampling.BICUBIC)])


def _spread(weighted: Tensor, weights: Tensor) -> Tensor:
    """Divide by the weights, and fill the places without any from the same image at half the size."""
    colours = weighted / weights.where(weights > 0, 1)
    if weights.all() or weights.numel() == 1:
        return colours
    coarse = _spread(*(F.avg_pool2d(each, 2, ceil_mode=True) for each in (weighted, weights)))
    return colours.where(weights > 0, F.interpolate(coarse, weights.shape[2:], mode="bilinear"))
