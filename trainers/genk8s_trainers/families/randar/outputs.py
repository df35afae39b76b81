"""From a model to image files: samples and previews."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.data.images import Pixels, ValueRange
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.task import Batch, File
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.canvas import Canvas, read_canvas
from genk8s_trainers.families.randar.conditions import Classes, Prompts
from genk8s_trainers.families.randar.config import RandarSampleConfig
from genk8s_trainers.families.randar.generation import complete, extrapolate, generate
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.viz.images import GRID_IMAGES, Npz, grid, png

_MOST_COLUMNS = 16


@dataclasses.dataclass
class ImageSampler:
    model: Transformer
    tokenizer: Tokenizer
    settings: RandarSampleConfig
    turns: Classes | Prompts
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
        """Yield the samples and their grid."""
        settings, turns = self.settings, self.turns
        if (settings.input or settings.extrapolate) and self.model.config.position_order != "random":
            raise UserError("This model knows only the raster order, so it cannot complete or enlarge images.")
        canvas = read_canvas(settings, self.tokenizer, self.model.side, self.value_range) if settings.input else None
        shown: list[Pixels] = []
        npz = None
        for first in range(0, len(indices), settings.batch):
            numbers = indices[first : first + settings.batch]
            pixels = self.draw(turns.labels(numbers), canvas).cpu().numpy()
            yield from ((f"{number:06}.png", png(image)) for number, image in zip(numbers, pixels, strict=True))
            shown += list(pixels[: GRID_IMAGES - len(shown)])
            if settings.npz:
                npz = npz or Npz(len(indices), pixels.shape[1:])
                npz.add(pixels)
        captions = turns.names(turns.labels(indices[: len(shown)]))
        yield "grid.png", png(grid(shown, captions, len(turns) if 1 < len(turns) <= _MOST_COLUMNS else None))
        if npz:
            yield "samples.npz", npz.finish()

    def previews(self, batch: Batch) -> Iterator[File]:
        """The true codes, the likeliest ones given the true ones before them, and new images of the same labels."""
        sheets: dict[str, list[Tensor]] = {"gt_recon": [], "pred_recon": [], "gen": []}
        side, size = self.model.side, self.settings.batch
        for codes, labels in zip(batch["codes"].split(size), batch["labels"].split(size), strict=True):
            with self._autocast():
                likeliest = self.model.likeliest(codes, labels, self.model.draw_order(len(codes)))
                drawn = generate(self.model, self.settings, labels)
            for sheet, own in zip(sheets.values(), (codes, likeliest, drawn), strict=True):
                sheet.append(self.tokenizer.decode(own.view(-1, side, side)).cpu())
        captions = self.turns.names(batch["labels"])
        columns = math.ceil(math.sqrt(2 * len(captions)))
        for name, sheet in sheets.items():
            yield f"{name}.png", png(grid(np.concatenate(sheet), captions, columns))

    def _autocast(self) -> torch.autocast:
        """Autocast for the transformer and its cache, on a GPU only. The tokenizer always runs in float32."""
        return autocast(self._device, self.precision, enabled=self._device.type == "cuda")
