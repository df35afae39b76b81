"""Images as raw tiles, so that a random crop reads a few of them and decodes nothing."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data import HELD_OUT, TRAIN, BrokenItem, Item, Preparer, Record, Source
from genk8s_trainers.data.images import Pixels, decode_image, labelled_items
from genk8s_trainers.data.images.formats import read_image
from genk8s_trainers.data.preparer import check_settings
from genk8s_trainers.data.writer import split_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr.config import FlowSrConfig

TILE = 256


def records_of(pixels: Pixels, label: int, is_whole: bool) -> Iterator[Record]:
    """Yield an image's tiles row by row, or the whole image as one tile. `place` lets a tile locate the others."""
    height, width = pixels.shape[:2]
    side = max(height, width) if is_whole else TILE
    for number, (top, left) in enumerate(itertools.product(range(0, height, side), range(0, width, side))):
        yield {
            "pixels": np.ascontiguousarray(pixels[top : top + side, left : left + side]),
            "place": np.array([height, width, side, number], np.int64),
            "label": np.array(label, np.int64),
        }


def area_resized(pixels: Pixels, short_side: int) -> Pixels:
    """Resize so that each new pixel is the exact mean of the area it covers.

    Pillow's box filter only approximates that.
    """
    height, width = (side * short_side // min(pixels.shape[:2]) for side in pixels.shape[:2])
    if (height, width) == pixels.shape[:2]:
        return pixels
    planes = [_averaged(_averaged(plane, height).T, width).T for plane in pixels.transpose(2, 0, 1)]
    return np.rint(np.stack(planes, 2)).astype(np.uint8)


def _averaged(values: NDArray[Any], rows: int) -> NDArray[np.float64]:
    edges = np.linspace(0, len(values), rows + 1)
    cut = np.minimum(edges.astype(int), len(values) - 1)
    sums = values.cumsum(0, np.float64)[cut] - values[cut] * (cut + 1 - edges)[:, None]
    return np.asarray(np.diff(sums, axis=0) * rows / len(values))


class TilePreparer(Preparer):
    kind = "image tiles"

    def __init__(self, config: FlowSrConfig, for_validation: bool = False) -> None:
        """Validation images are not cut into tiles, so that each record is one image."""
        self._data, self._for_validation = config.data, for_validation
        self._has_classes = config.model.num_classes is not None
        self._classes: list[str] = []

    def recipe(self) -> Mapping[str, Any]:
        return {
            "resize_size": self._data.resize_size,
            "for_validation": self._for_validation,
            "holds_out": not self._data.val_path,
            "has_classes": self._has_classes,
        }

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        check_settings(["resize_size"], self._data, stored, location)
        if self._has_classes and not stored["has_classes"]:
            raise UserError(f"{location} was prepared without classes. Prepare it again with model.num_classes.")
        if self._for_validation and not stored["for_validation"]:
            raise UserError(f"{location} is prepared for training. Point data.val_path at the images themselves.")

    def items(self, source: Source) -> Sequence[Item]:
        items, self._classes = labelled_items(source, use="needed" if self._has_classes else "unused")
        items = items if self._has_classes else list(map(_flattened, items))
        if self._for_validation:
            return [dataclasses.replace(item, split=TRAIN) for item in items]
        # Split by image rather than by record, because an image's tiles must stay together.
        share = 0 if self._data.val_path else self._data.held_out
        splits = [split_of(item, 0, share) for item in items]
        if share and len(items) > 1 and len(set(splits)) == 1:
            last = next((number for number in range(len(items))[::-1] if self._is_readable(items[number])), -1)
            splits[last] = HELD_OUT if splits[0] == TRAIN else TRAIN
        return [dataclasses.replace(item, split=split) for item, split in zip(items, splits, strict=True)]

    def info(self) -> Mapping[str, Any]:
        return {"classes": self._classes} if self._has_classes else {}

    def load(self, item: Item) -> Iterable[Record]:
        pixels = np.asarray(self._image(item))
        if self._data.resize_size:
            pixels = area_resized(pixels, self._data.resize_size)
        tiles = records_of(pixels, item.label, self._for_validation or item.split == HELD_OUT)
        caption = item.captioned({})
        return ({**tile, **caption} for tile in tiles)

    def picture(self, item: Item) -> Pixels:
        return np.asarray(self._image(item))

    def _image(self, item: Item) -> Image.Image:
        return decode_image(item.files[0].read(), not self._data.resize_size, self.value_range)

    def _is_readable(self, item: Item) -> bool:
        try:
            read_image(item.files[0].read(), may_be_thin=not self._data.resize_size)
        except BrokenItem:
            return False
        return True


def _flattened(item: Item) -> Item:
    """Without classes, a name keeps only its top folder apart. Names decide which images are held out."""
    top, slash, rest = item.name.partition("/")
    return dataclasses.replace(item, name=top + slash + rest.replace("/", "\\"))
