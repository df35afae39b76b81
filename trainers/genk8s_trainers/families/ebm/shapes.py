"""Generated images of coloured shapes. As in the original's data, a label describes only part of an image."""

import functools

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from genk8s_trainers.data.images.builtin import Images

COLOURS = {"red": (230, 50, 40), "green": (50, 210, 70), "blue": (60, 100, 250)}
OUTLINES = {
    "square": [(3, 3), (57, 3), (57, 57), (3, 57)],
    "triangle": [(30, 0), (60, 60), (0, 60)],
    "cross": [
        *[(21, 0), (39, 0), (39, 21), (60, 21), (60, 39), (39, 39)],
        *[(39, 60), (21, 60), (21, 39), (0, 39), (0, 21), (21, 21)],
    ],
}
NAMES = [*COLOURS, *OUTLINES]
BACKGROUND = (30, 30, 30)
_COUNT, _CANVAS, _OBJECT = 4096, 96, 60


@functools.cache
def scenes(side: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return images of one object each, and each object's colour and shape as indices into `NAMES`."""
    rng, pixels = np.random.default_rng(0), np.empty((_COUNT, side, side, 3), np.uint8)
    traits = rng.integers((0, len(COLOURS)), (len(COLOURS), len(NAMES)), (_COUNT, 2))
    for index, (colour, shape) in enumerate(traits):
        canvas, (left, top) = Image.new("RGB", (_CANVAS, _CANVAS), BACKGROUND), rng.integers(_CANVAS - _OBJECT, size=2)
        corners = [(int(left + x), int(top + y)) for x, y in OUTLINES[NAMES[shape]]]
        ImageDraw.Draw(canvas).polygon(corners, COLOURS[NAMES[colour]])
        pixels[index] = np.asarray(canvas.resize((side, side), Image.Resampling.BOX))
    return pixels, traits


def rendered_shapes(side: int) -> Images:
    """Label the images alternately by colour and by shape, so that only composition can ask for both."""
    pixels, traits = scenes(side)
    rows = np.arange(len(pixels))
    return Images(pixels, traits[rows, rows % 2], NAMES)
