"""A user's image as a grid of codes, with the cells that are to be drawn: inpainting and outpainting."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.files import MAX_FILE_BYTES
from genk8s_trainers.data.images import ValueRange, decode_image
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.inputs import fetch
from genk8s_trainers.networks.tokenizers.base import Tokenizer

MAX_GRIDS = 64
"""The largest canvas, as a multiple of the area of the grid that the model was trained on."""


class Canvas(NamedTuple):
    codes: Tensor
    known: Tensor


def read_canvas(settings: RandarSampleConfig, tokenizer: Tokenizer, side: int, value_range: ValueRange) -> Canvas:
    """Encode the input, resized so that its short side is the model's. A cell is unknown if any of its pixels is."""
    assert settings.input
    image = _read(settings.input, value_range)
    cell = min(image.size) / side
    columns, rows = (round(length / cell) for length in image.size)
    left, top, right, bottom = (math.ceil(pixels / cell) for pixels in settings.extend or (0, 0, 0, 0))
    if (left + columns + right) * (top + rows + bottom) > MAX_GRIDS * side**2:
        raise UserError(f"The canvas is over {MAX_GRIDS} times the model's image. Crop the input, or extend it less.")
    known = F.adaptive_max_pool2d(_to_draw(settings, image.size)[None].float(), (rows, columns))[0] == 0
    fitted = image.resize((columns * tokenizer.stride, rows * tokenizer.stride), Image.Resampling.BICUBIC)
    codes = tokenizer.encode(torch.from_numpy(np.array(fitted))[None].to(tokenizer.device))[0]
    margins = left, right, top, bottom
    return Canvas(F.pad(codes, margins), F.pad(known, margins))


def _to_draw(settings: RandarSampleConfig, size: tuple[int, int]) -> Tensor:
    """Return which pixels are to be drawn anew, as bool [height, width]."""
    width, height = size
    marked = torch.zeros(height, width, dtype=torch.bool)
    if settings.mask:
        mask = _read(settings.mask, value_range=None)
        if abs(mask.width * height / (mask.height * width) - 1) > 0.02:
            raise UserError(
                f"The mask is {mask.width}x{mask.height}, but the input {width}x{height}. Give it that shape."
            )
        marked = torch.from_numpy(np.array(ImageOps.grayscale(mask).resize(size, Image.Resampling.BOX)) >= 128)
        if marked.all() or not marked.any():
            raise UserError(f"{settings.mask} is all light or all dark. Make it black to keep, and white to draw anew.")
    if settings.box:
        left, top, right, bottom = settings.box
        if not (left < right <= width and top < bottom <= height):
            raise UserError(f"sample.box={settings.box} must be left, top, right and bottom within {width}x{height}.")
        marked[top:bottom, left:right] = True
    return marked


def _read(location: str, value_range: ValueRange | None) -> Image.Image:
    path = fetch(location)
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise BrokenItem("it is not one image")
        return decode_image(path.read_bytes(), value_range=value_range)
    except (BrokenItem, OSError) as error:
        raise UserError(f"Cannot use {location}: {error}. Give an image that a viewer can open.") from None
