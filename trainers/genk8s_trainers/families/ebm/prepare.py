"""Labelled images from class folders, or from the original's .npz."""

import io
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data import BrokenItem, Item, Record, Source, SourceFile, archives
from genk8s_trainers.data.images import (
    MAX_ASPECT,
    SOURCE_SUFFIXES,
    PicturePreparer,
    decode_image,
    image_files,
    labelled_items,
)
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.config import MOST_CLASSES
from genk8s_trainers.viz.images import png

log = logging.getLogger(__name__)

_USUAL_FILE = "data_clevr.npz"
_MOST_BYTES = {"arr_0": 16 * 2**30, "arr_1": 2**30}
_MOST_LABEL_NUMBERS = 4096


class LabelledPreparer(PicturePreparer):
    """A record's `label` is a class, or from an .npz a row of numbers."""

    def __init__(self, short_side: int) -> None:
        super().__init__(short_side)
        self._labels: dict[str, NDArray[Any] | None] = {}

    def items(self, source: Source) -> Sequence[Item]:
        files = source.files(SOURCE_SUFFIXES | {".npz"}, _pick)
        if len({file.suffix == ".npz" for file in files}) > 1:
            raise UserError(f"Some of {source} hold .npz files, and others images. Give sources of one kind.")
        if files[0].suffix != ".npz":
            items, self.classes = labelled_items(source, files)
            return items
        self._labels = {file.name: _read_labels(file) for file in files}
        if len({None if rows is None else (rows.shape[1], rows.dtype) for rows in self._labels.values()}) > 1:
            raise UserError(f"The .npz files in {source.location} have different kinds of labels. Point to one.")
        return [Item(file.name, (file,)) for file in files]

    def info(self) -> Mapping[str, Any]:
        if not self._labels:
            return super().info()
        if not (labels := [rows for rows in self._labels.values() if rows is not None]):
            return {"classes": ["0"], "numbered": True}
        rows = np.concatenate(labels)
        is_whole = rows.dtype.kind == "i" and rows.min() >= 0 and rows.max() < MOST_CLASSES
        limits: list[Any] = (rows.max(0) + 1).tolist() if is_whole else [None] * rows.shape[1]
        classes = [str(label) for label in range(limits[0])] if is_whole and len(limits) == 1 else []
        return {"classes": classes, "numbered": True, "label_limits": limits}

    def load(self, item: Item) -> Iterable[Record]:
        if item.name not in self._labels:
            return super().load(item)
        images, labels = _read_array(item.files[0], "arr_0"), self._labels[item.name]
        if images is None:
            raise UserError(f"{item.name} has no arr_0. Save it with numpy.savez(file, images, labels).")
        if images.ndim == 4 and images.shape[3] == 1:
            images = images[..., 0]
        sides, is_plain = images.shape[1:3], images.shape[3:] == (3,) and images.dtype == np.uint8
        is_images = images.ndim >= 3 and images.shape[3:] in ((), (3,), (4,)) and images.dtype == np.uint8
        if not (is_images and images.size and max(sides) <= MAX_ASPECT * min(sides)):
            raise UserError(
                f"arr_0 of {item.name} is {images.dtype} {list(images.shape)}. "
                "Save the images as uint8 [count, height, width, 3]."
            )
        labels = np.zeros((len(images), 1), np.int64) if labels is None else labels
        if len(labels) != len(images):
            raise UserError(f"{item.name} has {len(images)} images but {len(labels)} labels. Give each one a label.")
        return (
            {**self._record(pixels, is_plain), "label": label if len(label) > 1 else label.reshape(())}
            for pixels, label in zip(images, labels, strict=True)
        )

    def _record(self, pixels: NDArray[np.uint8], is_rgb: bool) -> Record:
        if is_rgb and self.short_side and min(pixels.shape[:2]) <= self.short_side:
            return {"pixels": pixels}  # a view, so that the array is in memory only once
        return self.convert(Image.fromarray(pixels) if is_rgb else decode_image(png(pixels)))


def _pick(files: list[SourceFile]) -> list[SourceFile]:
    """If there are both images and .npz files, take the kind with more bytes. The rest may be previews."""
    arrays = [file for file in files if file.suffix == ".npz"]
    images = image_files(files)
    usual = [file for file in arrays if file.name.lower() == _USUAL_FILE]
    return usual or max(images, arrays, key=lambda kind: (sum(file.size for file in kind), len(kind)))


def _read_labels(file: SourceFile) -> NDArray[Any] | None:
    """Read the labels as [count, numbers]: int64 if all are whole numbers, and otherwise float32."""
    if (labels := _read_array(file, "arr_1")) is None:
        log.warning("%s has no arr_1, so no labels. To give some, use numpy.savez(file, images, labels).", file.name)
        return None
    if labels.ndim not in (1, 2) or not 0 < labels.size <= len(labels) * _MOST_LABEL_NUMBERS:
        raise UserError(
            f"arr_1 of {file.name} is {list(labels.shape)}. Save the labels as [count] or [count, numbers]."
        )
    if not (np.abs(values := labels.reshape(len(labels), -1).astype(np.float64)) < 2**53).all():
        raise UserError(f"arr_1 of {file.name} holds a label that is not a finite number. Remove that image.")
    return values.astype(np.float32 if (values % 1).any() else np.int64)


def _read_array(file: SourceFile, name: str) -> NDArray[Any] | None:
    """Read one array of an .npz, or return None if it is absent.

    The size is checked first, and nothing is unpickled.
    """
    damaged = UserError(f"{file.name} is not a whole .npz file. Copy or download it again.")
    try:
        member = next((each for each in archives.members(file) if each.name == f"{name}.npy"), None)
    except UserError:
        raise damaged from None
    if member is None:
        return None
    if member.size > _MOST_BYTES[name]:
        raise UserError(f"{name} of {file.name} is over {_MOST_BYTES[name] >> 30} GiB. Split it into several files.")
    try:
        stream = io.BytesIO(content := member.read_range(0, member.size))
        is_first_version = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        if dtype.kind not in "biuf":
            raise UserError(f"{name} of {file.name} holds {dtype}, not numbers. Save plain arrays of numbers.")
        values = np.frombuffer(content, dtype, math.prod(shape), stream.tell())
        return values.reshape(shape, order="F" if is_fortran else "C")
    except (BrokenItem, ValueError, OverflowError):
        raise damaged from None
