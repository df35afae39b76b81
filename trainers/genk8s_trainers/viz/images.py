"""Images as files: single ones and labelled grids. Pixels are uint8 [height, width, 3]."""

import io
import logging
import math
import mmap
import tempfile
import textwrap
import zipfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.data.images import Pixels, ValueRange, decode_with_alpha, on_white
from genk8s_trainers.errors import UserError

log = logging.getLogger(__name__)


GRID_IMAGES = 100
"""The most that a grid of samples shows."""

_SMALLEST_TILE = 56
_GAP = 2
_LINE_HEIGHT, _LETTER_WIDTH, _MOST_LINES = 16, 6, 4


def readable_files(
    files: Iterable[SourceFile],
    value_range: ValueRange,
    may_be_thin: bool = False,
    has_more: bool = False,
    keep_alpha: bool = False,
) -> Iterator[tuple[SourceFile, Image.Image]]:
    """Decode images and skip broken ones with a warning. If all are broken, raise `UserError`.

    `has_more` says that these are only some of the files, so it is no error if none can be read.
    """
    faults, has_any = list[str](), has_more
    for file in files:
        try:
            image = decode_with_alpha(file.read(), may_be_thin, value_range)
        except BrokenItem as error:
            faults.append(f"{file.name!r}: {error}")
            continue
        has_any = True
        while faults:
            log.warning("Skipping %s", faults.pop(0))
        yield file, image if keep_alpha else on_white(image)
    if faults and not has_any:
        raise UserError(f"Cannot use {faults[0]}. Give an image that a viewer can open.")
    for fault in faults:
        log.warning("Skipping %s", fault)


def png(pixels: Pixels) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


class Npz:
    """An .npz whose `arr_0` is all the images. It grows on disk, as 50,000 of 256x256 take 10 GB."""

    def __init__(self, count: int, shape: Sequence[int]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lives until `finish`)
        self._archive = zipfile.ZipFile(self._file, "w")
        self._array = self._archive.open("arr_0.npy", "w", force_zip64=True)
        np.lib.format.write_array_header_1_0(
            self._array, {"descr": "|u1", "fortran_order": False, "shape": (count, *shape)}
        )

    def add(self, images: Pixels) -> None:
        self._array.write(images.tobytes())

    def finish(self) -> memoryview:
        with self._file:
            self._array.close()
            self._archive.close()
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))


def grid(images: Sequence[Pixels] | Pixels, labels: Sequence[str] = (), columns: int | None = None) -> Pixels:
    """Lay out images of one size in rows, enlarging small ones. A row has captions unless they repeat the row above."""
    columns = min(len(images), columns or math.ceil(math.sqrt(len(images))))
    zoom = math.ceil(_SMALLEST_TILE / min(images[0].shape[:2]))
    height, width = (side * zoom for side in images[0].shape[:2])
    rows = math.ceil(len(images) / columns)
    wrapped = {label: _wrapped(label, width) for label in labels}
    caption_height = _GAP + _LINE_HEIGHT * max(map(len, wrapped.values()), default=1)
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP + caption_height) + _GAP), "white")
    top = _GAP
    for first in range(0, len(images), columns):
        captions = labels[first : first + columns]
        if captions and (first == 0 or captions != labels[first - columns : first][: len(captions)]):
            for column, caption in enumerate(captions):
                sheet.paste(_caption(wrapped[caption], width, caption_height), (_GAP + column * (width + _GAP), top))
            top += caption_height
        for column, image in enumerate(images[first : first + columns]):
            tile = Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1))
            sheet.paste(tile, (_GAP + column * (width + _GAP), top))
        top += height + _GAP
    return np.asarray(sheet)[:top]


def _wrapped(text: str, width: int) -> list[str]:
    letters = width // _LETTER_WIDTH
    lines = textwrap.wrap(text[: 10 * width], letters, break_long_words=False, max_lines=_MOST_LINES, placeholder="...")
    return [line[:width] for line in lines] or [""]


def _caption(lines: list[str], width: int, height: int) -> Image.Image:
    font, strip = ImageFont.load_default(12), Image.new("RGB", (width, height), "white")
    for number, line in enumerate(lines):
        place = (max(0, (width - font.getlength(line)) // 2), 1 + number * _LINE_HEIGHT)
        ImageDraw.Draw(strip).text(place, line, fill="black", font=font)
    return strip
