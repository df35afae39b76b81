"""From a model to image files: samples and previews."""

import dataclasses
import math
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.data.images import Pixels, ValueRange
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.task import Batch, File
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.randar.canvas import Canvas, read_canvas
from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.families.randar.generation import complete, extrapolate, generate
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.viz.images import GRID_IMAGES, Npz, grid, png

_MOST_COLUMNS = 16


def chosen_labels(wanted: Sequence[str], classes: Sequence[str]) -> list[int]:
    """A class is named by its folder, or else by its number."""
    labels = {str(label): label for label in range(len(classes))} | {name: label for label, name in enumerate(classes)}
    names = [unicodedata.normalize("NFC", name) for name in wanted]
    for name in names:
        if name not in labels:
            raise unknown("class", name, classes, f"Give a class folder's name, or a number below {len(classes)}.")
    return [labels[name] for name in names] or list(range(len(classes)))


@dataclasses.dataclass
class ImageSampler:
    model: Transformer
    tokenizer: Tokenizer
    settings: RandarSampleConfig
    classes: Sequence[str]
    precision: str
    value_range: ValueRange

    def __post_init__(self) -> None:
        self._device = self.model.rotations.device
        self.tokenizer.to(self._device)

    def draw(self, labels: Tensor, canvas: Canvas | None = None) -> Tensor:
        labels = labels.to(self._device)
        with self._autocast():
            if canvas is not None:
                codes = complete(self.model, self.settings, labels, *canvas)
            else:
                codes = (extrapolate if self.settings.extrapolate else generate)(self.model, self.settings, labels)
        return self.tokenizer.decode(codes, self.settings.size)

    def samples(self, indices: range) -> Iterator[File]:
        """Yield the samples and their grid. The classes are cycled through, so a sample's number decides its class."""
        settings, turns = self.settings, chosen_labels(self.settings.classes, self.classes)
        if (settings.input or settings.extrapolate) and self.model.config.position_order != "random":
            raise UserError("This model knows only the raster order, so it cannot complete or enlarge images.")
        canvas = read_canvas(settings, self.tokenizer, self.model.side, self.value_range) if settings.input else None
        shown: list[Pixels] = []
        npz = None
        for first in range(0, len(indices), settings.batch):
            numbers = indices[first : first + settings.batch]
            pixels = self.draw(torch.tensor([turns[number % len(turns)] for number in numbers]), canvas).cpu().numpy()
            yield from ((f"{number:06}.png", png(image)) for number, image in zip(numbers, pixels, strict=True))
            shown += list(pixels[: GRID_IMAGES - len(shown)])
            if settings.npz:
                npz = npz or Npz(len(indices), pixels.shape[1:])
                npz.add(pixels)
        captions = [self.classes[turns[number % len(turns)]] for number in indices[: len(shown)]]
        yield "grid.png", png(grid(shown, captions, len(turns) if 1 < len(turns) <= _MOST_COLUMNS else None))
        if npz:
            yield "samples.npz", npz.finish()

    def previews(self, batch: Batch) -> Iterator[File]:
        """The true codes, the likeliest ones given the true ones before them, and new images of the same classes."""
        sheets: dict[str, list[Tensor]] = {"gt_recon": [], "pred_recon": [], "gen": []}
        side, size = self.model.side, self.settings.batch
        for codes, labels in zip(batch["codes"].split(size), batch["labels"].split(size), strict=True):
            with self._autocast():
                likeliest = self.model.likeliest(codes, labels, self.model.draw_order(len(codes)))
                drawn = generate(self.model, self.settings, labels)
            for sheet, own in zip(sheets.values(), (codes, likeliest, drawn), strict=True):
                sheet.append(self.tokenizer.decode(own.view(-1, side, side)).cpu())
        captions = [
            self.classes[label] if label < len(self.classes) else str(label) for label in batch["labels"].tolist()
        ]
        columns = math.ceil(math.sqrt(2 * len(captions)))
        for name, sheet in sheets.items():
            yield f"{name}.png", png(grid(np.concatenate(sheet), captions, columns))

    def _autocast(self) -> torch.autocast:
        """Autocast for the transformer and its cache, on a GPU only. The tokenizer always runs in float32."""
        return autocast(self._device, self.precision, enabled=self._device.type == "cuda")
