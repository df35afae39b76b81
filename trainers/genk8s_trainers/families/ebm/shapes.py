"""Rendered pictures that need no download. As in the original's data, a label names only one of a picture's objects."""

import functools

import numpy as np
from PIL import Image, ImageDraw

from genk8s_trainers.builtin_pictures import Pictures

COLOURS = {"square": (230, 50, 40), "disc": (50, 210, 70), "triangle": (60, 100, 250)}
BACKGROUND = (30, 30, 30)
_COUNT, _CANVAS, _OBJECT = 4096, 96, 38


@functools.cache
def rendered_shapes(side: int) -> Pictures:
    """One or two of the three shapes, each somewhere in a quarter of its own."""
    rng, names = np.random.default_rng(0), list(COLOURS)
    pixels, labels = np.empty((_COUNT, side, side, 3), np.uint8), np.empty(_COUNT, np.int64)
    for index in range(_COUNT):
        canvas = Image.new("RGB", (_CANVAS, _CANVAS), BACKGROUND)
        pen, shown = ImageDraw.Draw(canvas), rng.permutation(len(names))[: rng.integers(1, 3)]
        for label, quarter in zip(shown, rng.permutation(4), strict=False):
            left, top = (half * _CANVAS // 2 + rng.integers(_CANVAS // 2 - _OBJECT + 1) for half in divmod(quarter, 2))
            right, bottom, name = left + _OBJECT - 1, top + _OBJECT - 1, names[label]
            if name == "triangle":
                pen.polygon([(left, bottom), (right, bottom), ((left + right) / 2, top)], COLOURS[name])
            else:
                (pen.rectangle if name == "square" else pen.ellipse)((left, top, right, bottom), COLOURS[name])
        pixels[index], labels[index] = canvas.resize((side, side), Image.Resampling.BOX), shown[0]
    return Pictures(pixels, labels, names)
