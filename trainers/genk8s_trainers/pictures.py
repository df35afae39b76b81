"""Pictures as files: single ones and labelled grids. Pixels are uint8 [height, width, 3]."""

import io
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

Pixels = NDArray[np.uint8]

_SMALLEST_TILE = 56
_GAP = 2
_CAPTION_HEIGHT = 18


def png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def grid(pictures: Sequence[Pixels] | Pixels, labels: Sequence[str] = (), columns: int | None = None) -> Pixels:
    """Pictures of one size, row by row, small ones enlarged. A row is captioned unless it repeats the labels above."""
    columns = min(len(pictures), columns or math.ceil(math.sqrt(len(pictures))))
    zoom = math.ceil(_SMALLEST_TILE / min(pictures[0].shape[:2]))
    height, width = (side * zoom for side in pictures[0].shape[:2])
    rows = math.ceil(len(pictures) / columns)
    sheet = Image.new(
        "RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP + _CAPTION_HEIGHT) + _GAP), "white"
    )
    top = _GAP
    for first in range(0, len(pictures), columns):
        captions = labels[first : first + columns]
        if captions and (first == 0 or captions != labels[first - columns : first][: len(captions)]):
            for column, caption in enumerate(captions):
                sheet.paste(_caption(caption, width), (_GAP + column * (width + _GAP), top))
            top += _CAPTION_HEIGHT
        for column, picture in enumerate(pictures[first : first + columns]):
            tile = Image.fromarray(picture.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(tile, (_GAP + column * (width + _GAP), top))
        top += height + _GAP
    return np.asarray(sheet)[:top]


def _caption(text: str, width: int) -> Image.Image:
    font = ImageFont.load_default(12)
    text = " ".join(text.split())[:width]
    strip = Image.new("RGB", (width, _CAPTION_HEIGHT), "white")
    ImageDraw.Draw(strip).text((max(0, (width - font.getlength(text)) // 2), 1), text, fill="black", font=font)
    return strip
