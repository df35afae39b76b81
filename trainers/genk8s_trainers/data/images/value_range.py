"""Which values of 16-bit and float images are black and white.

Their files do not say. Stretching each image by itself would make equal values differ, so a set has one range: the
user's, or else the conventional one if the images fill it.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.data.images.formats import Deep, read_image
from genk8s_trainers.errors import UserError

_DEEP_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".ppm")
_SURVEYED = 64
_OUTLIERS = 0.001
_OVERSHOOT = 0.05
_LEAST_SPREAD = 1 / 8


class _Span(NamedTuple):
    low: float
    high: float
    white: float

    @property
    def fits(self) -> bool:
        return self.low >= -_OVERSHOOT * self.white and self.high <= (1 + _OVERSHOOT) * self.white

    @property
    def fills(self) -> bool:
        spread = self.high - self.low
        return self.high == 0 or (self.high >= self.white / 2 and not 0 < spread < _LEAST_SPREAD * self.white)


class ValueRange:
    def __init__(self, given: Sequence[float] = (), files: Iterable[SourceFile] = ()) -> None:
        """`given` is `data.value_range`. `files` are the set, which is looked at only if an image raises a doubt."""
        self.files = files
        self._given = given
        self._spans: list[_Span] | None = None
        self._lock = threading.Lock()

    def of(self, image: Deep) -> tuple[float, float]:
        """Black and white for this image. Raises `UserError` if the user must choose them."""
        if self._given:
            return self._given[0], self._given[1]
        span = _span_of(image)
        if span.fits and span.fills:
            return 0, image.white
        alike = [other for other in self._survey() if other.white == span.white]
        # A dark image in a set of bright ones is just dark.
        if span.fits and alike and 2 * sum(other.fills for other in alike) >= len(alike):
            return 0, image.white
        raise _refusal([span, *alike])

    def _survey(self) -> list[_Span]:
        with self._lock:
            if self._spans is None:
                # An image in a Parquet row has no size, and perhaps no extension.
                self.files = files = [file for file in self.files if file.suffix in _DEEP_SUFFIXES or not file.size]
                spans = []
                for file in files[:: math.ceil(len(files) / _SURVEYED) or 1]:
                    with contextlib.suppress(BrokenItem):
                        if isinstance(image := read_image(file.read(), may_be_thin=True), Deep):
                            spans.append(_span_of(image))
                self._spans = spans
            return self._spans


class OwnRange(ValueRange):
    """Stretches each image by itself, which suits comparing their patterns, but not training."""

    def of(self, image: Deep) -> tuple[float, float]:
        low, high, white = _span_of(image)
        return (low, high) if low < high else (0, white)


def _span_of(image: Deep) -> _Span:
    """The range of the visible values. A few outliers, such as a sensor's hot pixels, do not count."""
    values = image.values if image.alpha is None else image.values[image.alpha > 0]
    values = values[np.isfinite(values)]
    if not values.size:
        return _Span(0, 0, image.white)
    last = int(_OUTLIERS * values.size)
    ranks = [last, values.size - 1 - last]
    low, high = np.partition(values, ranks)[ranks]
    if low == high:
        low, high = values.min(), values.max()
    return _Span(float(low), float(high), image.white)


def _refusal(spans: list[_Span]) -> UserError:
    low, high, white = min(span.low for span in spans), max(span.high for span in spans), spans[0].white
    if white > 1 and 0 <= low <= high / 2:
        # A sensor's whole range also suits images that were not looked at.
        advised = f"0,{2 ** int(high).bit_length() - 1}"
    else:
        advised = f"{low:.7g},{high:.7g}" if low < high else f"{min(low, 0):.7g},{max(high, 0):.7g}"
    kind = "float" if white == 1 else "16-bit"
    otherwise = f", or 0,{white} if they are meant to look flat or dark" if all(span.fits for span in spans) else ""
    return UserError(
        f"The {kind} images have values from {low:.7g} to {high:.7g}, so the usual 0 to {white} would lose their "
        f"contrast.\nGive black and white for the whole set: add data.value_range={advised}{otherwise}."
    )
