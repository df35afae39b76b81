"""The jump family's `Task`, through which the engine trains, samples and scores it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor, nn

from genk8s_trainers.config.settings import flatten
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump import outputs
from genk8s_trainers.families.jump.builtin import density
from genk8s_trainers.families.jump.config import JumpConfig
from genk8s_trainers.families.jump.convert import original_settings
from genk8s_trainers.families.jump.data_config import PUBLISHED_IMAGES, SyntheticConfig
from genk8s_trainers.families.jump.datasets import Data, RealImages, RowSet, pixel_range
from genk8s_trainers.families.jump.deriving import derived_of_data, derived_of_import, metadata_of_published_images
from genk8s_trainers.families.jump.metadata import DOCUMENTS, IMAGES, RANGES, DataMetadata
from genk8s_trainers.families.jump.model import Model
from genk8s_trainers.families.jump.prepare import JumpPreparer
from genk8s_trainers.families.jump.schedules import Schedule, quantity_of
from genk8s_trainers.families.jump.sources.table import Matrix
from genk8s_trainers.families.jump.statistics import statistics
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.viz.charts import histograms_png
from genk8s_trainers.viz.images import grid, png

log = logging.getLogger(__name__)

_GRID_IMAGES, _GRID_WIDTH, _PREVIEW_DOCUMENTS = 64, 8, 10
_MOST_VALUES_AT_ONCE = 2**24
_TRAINING_IMAGES = {"mnist": 60_000, "cifar10": 50_000}


class JumpTask(IndexedTask[JumpConfig]):
    import_settings = staticmethod(original_settings)

    def __init__(self, config: JumpConfig, derived: Mapping[str, Tensor]) -> None:
        super().__init__(config, derived)
        self.metadata = DataMetadata.of(derived)
        assert self.metadata.solved
        self.schedule = Schedule(config.diffusion, self.metadata.solved)

    @classmethod
    def preparer(cls, config: JumpConfig) -> JumpPreparer:
        return JumpPreparer(config.data)

    @classmethod
    def derive(cls, config: JumpConfig) -> dict[str, Tensor]:
        return derived_of_data(config)

    @classmethod
    def made_up_data(cls, config: JumpConfig) -> MadeUpData | None:
        """A table's width is known only from its data."""
        if config.data.chosen_builtin or (name := config.data.name) not in PUBLISHED_IMAGES:
            return None
        derived = metadata_of_published_images(config, name).as_derived()
        return MadeUpData({"x": torch.zeros(PUBLISHED_IMAGES[name])}, derived, _TRAINING_IMAGES.get(name))

    @functools.cached_property
    def _data(self) -> Data:
        data = Data(self.config)
        now, then = data.metadata(), self.metadata
        if now.shape != then.shape or (now.names and then.names and now.names != then.names):
            raise UserError(
                f"{self.config.data.path or self.config.data.builtin} has other columns or another shape than the "
                "data of these weights. Point data.path at data like those."
            )
        return data

    def load_data(self) -> Dataset:
        return self._split(held_out=False)

    def load_held_out(self) -> Dataset | None:
        return self._split(held_out=True) or None

    def load_real_pictures(self) -> Dataset | None:
        return RealImages(self._data.images()) if self.metadata.form == IMAGES else None

    def _split(self, held_out: bool) -> Dataset:
        if self.metadata.form == IMAGES:
            return self._data.images(held_out)
        rows = self._data.rows
        return RowSet(rows.held_out if held_out else rows.train, self.metadata, self.config, rows.fingerprint)

    def build_model(self) -> nn.Module:
        return Model(self.config.model, self.schedule, tuple(self.metadata.shape))

    def decays(self, name: str, parameter: nn.Parameter) -> bool:
        return True

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        every = self.config.sample.progress_every
        if self.metadata.form == IMAGES:
            yield from self._image_files(model, indices, every)
            return
        *earlier, rows = self._draw_rows(model, len(indices), every)
        yield "samples.csv", outputs.as_csv(rows, self.metadata, indices)
        if self.metadata.form == DOCUMENTS:
            yield "top-words.txt", outputs.top_words(rows, self.metadata, indices, self.config.sample.top_words)
        for number, stage in enumerate(earlier):
            yield f"progress-{number:03}.csv", outputs.as_csv(stage, self.metadata, indices)

    def score(self, model: nn.Module) -> Mapping[str, float]:
        if self.metadata.form == IMAGES or not self.config.eval.count:
            return {}
        rows, (drawn,) = self._data.rows, self._draw_rows(model, self.config.eval.count)
        scores = statistics(self.metadata.form, rows.train, drawn)
        held = statistics(self.metadata.form, rows.held_out, drawn, "held") if rows.held_out.shape[0] else {}
        return scores | {name: value for name, value in held.items() if name not in scores}

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        if self.metadata.form != IMAGES:
            raise UserError("This run draws rows of numbers, and no images. Leave out eval.reference.")
        if guidance is not None:
            raise UserError("The jump family has no classes, and so no guidance. Leave out eval.guidance.")
        return torch.cat([self._pixels(stages[-1]) for stages in self._draw(model, len(indices))]).expand(-1, -1, -1, 3)

    def _draw(self, model: nn.Module, count: int, progress_every: int = 0) -> Iterator[list[Tensor]]:
        assert isinstance(model, Model)
        settings = self.config.sample
        size = max(1, min(settings.batch, _MOST_VALUES_AT_ONCE // int(np.prod(model.state_shape))))
        if self.metadata.form == IMAGES:
            # A batch that suits rows of numbers is far too large for a UNet.
            size = min(size, self.config.train.micro_batch)
        for first in range(0, count, size):
            yield model.draw(min(size, count - first), settings.use_pred, progress_every)

    def _draw_rows(self, model: nn.Module, count: int, progress_every: int = 0) -> list[Matrix]:
        ranges = self.derived[RANGES].numpy() if self.config.sample.in_range and RANGES in self.derived else None
        batches = [
            [outputs.in_users_units(stage.cpu().numpy(), self.metadata, ranges) for stage in stages]
            for stages in self._draw(model, count, progress_every)
        ]
        return [sparse.vstack(stage, format="csr") for stage in zip(*batches, strict=True)]

    def _pixels(self, x: Tensor) -> Tensor:
        """Convert samples to uint8 [count, height, width, channels]."""
        low, high = pixel_range(self.config)
        return ((x - low) * (255 / (high - low))).round().clamp(0, 255).byte().permute(0, 2, 3, 1).cpu()

    def _image_files(self, model: nn.Module, indices: range, progress_every: int) -> Iterator[File]:
        numbers, shown = iter(indices), list[Tensor]()
        for stages in self._draw(model, len(indices), progress_every):
            for strip in torch.stack([self._pixels(stage) for stage in stages], 1):
                number = next(numbers)
                yield f"{number:06}.png", png(strip[-1].squeeze(-1).numpy())
                if progress_every:
                    yield f"progress/{number:06}.png", png(torch.cat(list(strip), 1).squeeze(-1).numpy())
                shown += [strip[-1]] * (len(shown) < _GRID_IMAGES)
        yield "grid.png", _grid(torch.stack(shown))

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        metadata, x = self.metadata, batch["x"]
        if metadata.form == IMAGES:
            yield "samples.png", _grid(self.draw_pictures(model, np.arange(min(len(x), _GRID_IMAGES)), None))
            return
        (drawn,) = self._draw_rows(model, len(x))
        if metadata.form == DOCUMENTS:
            shown = range(min(len(x), _PREVIEW_DOCUMENTS))
            yield "top-words.txt", outputs.top_words(drawn[: len(shown)], metadata, shown, self.config.sample.top_words)
        info = self._data.rows.info
        curve = density(info["builtin"], SyntheticConfig(**info["synthetic"])) if info.get("builtin") else None
        panels = outputs.histograms(outputs.in_users_units(x.cpu().numpy(), metadata), drawn, metadata, curve)
        yield "histograms.png", histograms_png(panels, self.config.preview.xsqrt)

    @classmethod
    def derive_imported(cls, config: JumpConfig, weights: Weights) -> dict[str, Tensor]:
        return dict(weights.derived) if "about" in weights.derived else derived_of_import(config, weights)

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        return weights.network(self.config.sample.ema)

    def export(self, weights: Weights) -> Weights:
        """Also export the solved schedule, which the original needs as explicit numbers, and all settings that sampling
        reads.
        """
        config, solved = dataclasses.asdict(self.config), self.schedule.solved
        settings = flatten(
            {section: config[section] for section in ("diffusion", "model", "sample", "preview", "eval")}
        )
        source = {"path": None, "prepare_in": None, "builtin": self.config.data.chosen_builtin}
        settings |= flatten({"data": config["data"] | source})
        settings |= {
            "diffusion.signal_stat": solved.signal_stat,
            "diffusion.lbd": solved.lbd,
            f"diffusion.{quantity_of(self.config.diffusion)}_end": solved.end,
        }
        return Weights(weights.content, {**weights.settings, **settings}, derived=self.derived)


def _grid(pixels: Tensor) -> bytes:
    return png(grid(pixels.expand(-1, -1, -1, 3).numpy(), columns=_GRID_WIDTH))
