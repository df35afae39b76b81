"""A run's images, and whether their labels suit its model."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data import Record, Records, open_data
from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.data.images.crops import center_crop
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.errors import UserError
from genk8s_trainers.families import RecordDataset, RecordList
from genk8s_trainers.families.ebm.config import EbmConfig
from genk8s_trainers.families.ebm.metadata import DataMetadata
from genk8s_trainers.families.ebm.prepare import LabelledPreparer
from genk8s_trainers.families.ebm.shapes import rendered_shapes

log = logging.getLogger(__name__)

_COLUMNS = {"class": 1, "attributes": 3, "relation": 11}


@dataclasses.dataclass
class LabelledImages(RecordDataset):
    side: int

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        records = self.records.read(indices)
        pixels = np.stack([self._square(record["pixels"]) for record in records])
        labels = np.stack([record["label"].reshape(-1) for record in records])
        return {"pixels": torch.from_numpy(pixels), "label": torch.from_numpy(labels)}

    def _square(self, pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return pixels if pixels.shape[:2] == (self.side, self.side) else center_crop(Image.fromarray(pixels), self.side)


class ImageData:
    def __init__(self, config: EbmConfig) -> None:
        settings, side = config.data, config.data.image_size
        self._config, self._source = config, settings.path or f"data.builtin={settings.builtin}"
        self._info: Mapping[str, Any]
        splits: Sequence[Records | RecordList]
        if settings.path is None and (name := settings.builtin):
            pixels, labels, classes, _ = rendered_shapes(side) if name == "shapes" else builtin_images(name)
            records: list[Record] = [{"pixels": p, "label": label} for p, label in zip(pixels, labels, strict=True)]
            cut, self._info = int(len(records) * settings.held_out), {"classes": classes}
            splits = [RecordList(part, f"{name} {len(part)}") for part in (records[cut:], records[:cut])]
        else:
            data = open_data(config, LabelledPreparer(side))
            splits, self._info = [data.train, data.held_out], data.info
        self.train, self.held_out = (LabelledImages(split, side) for split in splits)
        self._limits: list[int | None] = self._info.get("label_limits") or [len(self._info["classes"])]

    def metadata(self) -> DataMetadata:
        model = self._config.model
        if model.label_encoder == "none" or (self._limits == [1] and not model.num_classes):
            return DataMetadata("none")
        self._check_kind(model.label_encoder)
        sizes = [limit or 0 for limit in self._limits]
        if model.label_encoder == "position":
            sizes = [len(sizes)]
        elif model.label_encoder == "relation":
            sizes = [*map(max, sizes[:5], sizes[5:10]), sizes[10]]
        names = [] if self._info.get("numbered") else self._info["classes"]
        metadata = label_metadata(self._config, model.num_classes or sizes, names)
        self.check(metadata)
        return metadata

    def check(self, metadata: DataMetadata) -> None:
        """Refuse labels that are out of the model's range, or whose class names differ from the model's."""
        if metadata.encoder == "none":
            return
        self._check_kind(metadata.encoder)
        pairs = zip(self._limits, metadata.limits, strict=False)
        if len(self._limits) != len(metadata.limits) or any(
            ours and theirs and theirs > ours for theirs, ours in pairs
        ):
            raise UserError(
                f"The labels of {self._source} do not fit model.num_classes={metadata.sizes}. "
                "Use data like the model's, or begin a new run with model.num_classes=[]."
            )
        if metadata.names and not self._info.get("numbered"):
            for number, (theirs, ours) in enumerate(zip(self._info["classes"], metadata.names, strict=False)):
                if ours not in (theirs, str(number)):
                    raise UserError(
                        f"Class {number} of {self._source} is {theirs[:80]!r}, but the model's is {ours[:80]!r}. "
                        "Use data with the model's classes in its order, or begin a new run."
                    )

    def _check_kind(self, encoder: str) -> None:
        if encoder != "position" and (None in self._limits or len(self._limits) != _COLUMNS[encoder]):
            kind = "real, negative or huge" if None in self._limits else "whole"
            fitting = (name for name, columns in _COLUMNS.items() if kind == "whole" and columns == len(self._limits))
            raise UserError(
                f"A label of {self._source} is {len(self._limits)} {kind} numbers, which model.label_encoder={encoder} "
                f"does not take. Set it to {next(fitting, 'position')}, or to none."
            )


def label_metadata(config: EbmConfig, sizes: list[int], names: Sequence[str] = ()) -> DataMetadata:
    """Classes without `names` take `data.class_names`, or else their numbers."""
    if (encoder := config.model.label_encoder) != "class":
        return DataMetadata(encoder, sizes)
    if not names and (names := config.data.class_names) and len(names) != sizes[0]:
        log.warning("data.class_names has %d names for %d classes, so they keep their numbers.", len(names), sizes[0])
        names = []
    return DataMetadata(encoder, sizes, [*names, *map(str, range(len(names), sizes[0]))])
