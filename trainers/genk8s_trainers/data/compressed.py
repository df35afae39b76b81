"""Images that a record stores as their original file. Reading gives the very pixels that were prepared."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data.preparer import Record

MIN_PIXEL_BYTES = 2**16
"""Smaller images are cheap to store, and decoding them would take longer than the rest of their loading."""
_FORMATS = ("JPEG", "WEBP")


class FilePixels(np.ndarray[tuple[int, ...], np.dtype[np.uint8]]):
    """Pixels that `pixels_of` can make again from `file`. An array that is derived from them has no `file`."""

    file: bytes | None = None


def with_file(record: Record, file: bytes) -> Record:
    """Attach the file to the record's `pixels` if it takes at most half the room, and gives just those pixels.

    It does not if they were turned, cropped or recoloured.
    """
    pixels = np.asarray(record.get("pixels", ()))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.nbytes < max(MIN_PIXEL_BYTES, 2 * len(file)):
        return record
    try:
        if not np.array_equal(pixels_of(file, pixels.shape), pixels):
            return record
    except OSError:
        return record
    marked = pixels.view(FilePixels)
    marked.file, marked.flags.writeable = file, False
    return {**record, "pixels": marked}


def pixels_of(file: bytes, shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """This is a part of the stored format, so its result must not change."""
    image: Image.Image = Image.open(io.BytesIO(file), formats=_FORMATS)
    if image.mode != "RGB":
        image = image.convert("RGB")
    if image.size != (size := (shape[1], shape[0])):
        image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    return np.asarray(image)
