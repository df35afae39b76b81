"""Crops of the training images and of the held-out ones."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data import Record, Records, open_data
from genk8s_trainers.data.images import Pixels
from genk8s_trainers.data.images.builtin import builtin_images, package_folder
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.errors import UserError
from genk8s_trainers.families import RecordDataset, RecordList
from genk8s_trainers.families.flowsr.config import FlowSrConfig
from genk8s_trainers.families.flowsr.prepare import TilePreparer, records_of
from genk8s_trainers.utils.extras import needing_extra

TRAINING_PHOTOS = {
    "skimage": ("data/brick.png", "data/camera.png", "data/ihc.png", "data/motorcycle_left.png", "data/rocket.jpg"),
    "sklearn": ("datasets/images/china.jpg", "datasets/images/flower.jpg"),
}
HELD_OUT_PHOTOS = {"skimage": ("data/astronaut.png", "data/chelsea.png", "data/coffee.png")}
_HELD_OUT_STRIPES = 16
Tiles = Records | RecordList


@dataclasses.dataclass
class Crops(RecordDataset):
    """Each tile gives one crop from anywhere in the tile's image, so larger images are sampled more often."""

    size: int
    is_random: bool
    has_labels: bool
    is_scored: bool = False
    """Whether a batch also holds what `measure` needs: each image's number, and its sides without padding."""
    realsr_scale: int | None = None
    """If given, a batch also holds the `small` images. That degradation branches too much to run on the device."""
    swaps_colours: bool = False

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        numbers = indices.tolist()
        records = dict(zip(numbers, self.records.read(numbers), strict=True))
        # A scored crop is seeded by its own number, so that it does not depend on the rest of its batch.
        generators = [np.random.default_rng(number) if self.is_scored else rng for number in numbers]
        windows = [self._window(number, records[number], own) for number, own in zip(numbers, generators, strict=True)]
        others = sorted({number for window in windows for number in window.corners} - records.keys())
        records |= zip(others, self.records.read(others), strict=True)
        crops = [window.cut(records) for window in windows]
        pixels = np.stack([self._filled(crop) for crop in crops])
        if self.swaps_colours:
            pixels = np.stack([crop[..., rng.permutation(3)] for crop in pixels])
        batch = {"pixels": torch.from_numpy(pixels)}
        if self.realsr_scale:
            # Only this degradation needs SciPy.
            with needing_extra("flowsr"):
                from genk8s_trainers.families.flowsr.realsr import degraded

            small = [degraded(clean, own, self.realsr_scale) for clean, own in zip(pixels, generators, strict=True)]
            batch["small"] = torch.from_numpy(np.stack(small))
        if self.has_labels:
            batch["labels"] = torch.tensor([int(records[number]["label"]) for number in numbers])
        if self.is_scored:
            batch |= {"numbers": torch.tensor(numbers), "sides": torch.tensor([crop.shape[:2] for crop in crops])}
        return batch

    def _window(self, index: int, record: Record, rng: np.random.Generator) -> "_Window":
        height, width, side, number = record["place"].tolist()
        rows, columns = min(height, self.size), min(width, self.size)
        top, left = (
            int(rng.integers(room + 1)) if self.is_random else room // 2 for room in (height - rows, width - columns)
        )
        touched = itertools.product(
            range(top // side, -(-(top + rows) // side)), range(left // side, -(-(left + columns) // side))
        )
        first, across = index - number, -(-width // side)
        corners = {first + row * across + column: (row * side - top, column * side - left) for row, column in touched}
        return _Window(rows, columns, corners)

    def _filled(self, crop: Pixels) -> Pixels:
        if crop.shape[:2] == (self.size, self.size):
            return crop
        return np.pad(crop, [(0, self.size - crop.shape[0]), (0, self.size - crop.shape[1]), (0, 0)], "symmetric")


@dataclasses.dataclass
class _Window:
    height: int
    width: int
    corners: dict[int, tuple[int, int]]
    """For each tile that the window overlaps, the position of its top left corner relative to the window."""

    def cut(self, records: dict[int, Record]) -> Pixels:
        crop = np.empty((self.height, self.width, 3), np.uint8)
        for number, (top, left) in self.corners.items():
            part = records[number]["pixels"][max(0, -top) : self.height - top, max(0, -left) : self.width - left]
            crop[max(0, top) :, max(0, left) :][: part.shape[0], : part.shape[1]] = part
        return crop


def training_crops(config: FlowSrConfig) -> Crops:
    return _crops(config, _splits(config)[0], config.data.image_size, config.data.random_crop, is_scored=False)


def validation_crops(config: FlowSrConfig) -> Crops:
    """With `data.val_path` no training image is needed, so that imported weights can be scored."""
    data = config.data
    tiles = _validation(config) if data.val_path else _splits(config)[1]
    return _crops(config, tiles, data.val_img_size, data.random_crop_val, is_scored=True)


def _crops(config: FlowSrConfig, tiles: Tiles, size: int, is_random: bool, is_scored: bool) -> Crops:
    realsr_scale = config.ir.scale if config.ir.degradation == "realsr" else None
    has_labels, swaps_colours = config.model.num_classes is not None, config.data.swap_colours and not is_scored
    return Crops(tiles, size, is_random, has_labels, is_scored, realsr_scale, swaps_colours)


def _splits(config: FlowSrConfig) -> tuple[Tiles, Tiles]:
    if config.data.builtin and config.data.path is None:
        return _builtin(config.data.builtin)
    data = open_data(config, TilePreparer(config))
    _check_classes(config, data.info.get("classes", []), "data.path")
    return data.train, data.held_out


def _validation(config: FlowSrConfig) -> Tiles:
    own = dataclasses.replace(config, data=dataclasses.replace(config.data, path=config.data.val_path))
    data = open_data(own, TilePreparer(own, for_validation=True))
    classes = data.info.get("classes", [])
    _check_classes(config, classes, "data.val_path")
    if classes and config.data.path and classes != open_data(config, TilePreparer(config)).info["classes"]:
        raise UserError("data.val_path has other class folders than data.path. Give both the same ones.")
    return data.train


def _check_classes(config: FlowSrConfig, classes: list[str], key: str) -> None:
    if (most := config.model.num_classes) and len(classes) > most:
        raise UserError(f"{key} has {len(classes)} class folders. Set model.num_classes={len(classes)}, not {most}.")


def bundled_photos(names: Mapping[str, Sequence[str]]) -> list[Pixels]:
    paths = [package_folder(package) / name for package in names for name in names[package]]
    # Their values are taken as stored, so that the demo's data never change with the rules for users' files.
    return [np.asarray(Image.open(path).convert("RGB")) for path in paths]


@functools.cache
def _builtin(name: str) -> tuple[Tiles, Tiles]:
    def in_memory(images: Sequence[Pixels], is_whole: bool) -> Tiles:
        records = [record for pixels in images for record in records_of(pixels, 0, is_whole)]
        return RecordList(records, f"{name} {len(records)}")

    if name == "photos":
        train, held_out = bundled_photos(TRAINING_PHOTOS), bundled_photos(HELD_OUT_PHOTOS)
    else:
        stripes = list(np.tile(builtin_images(name).pixels, (1, 2, 2, 1)))
        train, held_out = stripes[_HELD_OUT_STRIPES:], stripes[:_HELD_OUT_STRIPES]
    return in_memory(train, is_whole=False), in_memory(held_out, is_whole=True)
