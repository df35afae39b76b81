"""The ebm family's `Task`, through which the engine trains, samples and scores it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.data import SourceFile
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, Companion, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.config import LABEL_SIZES, PLANE_FACTORS, EbmConfig
from genk8s_trainers.families.ebm.convert import original_settings
from genk8s_trainers.families.ebm.datasets import ImageData, label_metadata
from genk8s_trainers.families.ebm.metadata import FACTOR, DataMetadata
from genk8s_trainers.families.ebm.model import Denoiser, ImageDenoiser, PlaneDenoiser
from genk8s_trainers.families.ebm.outputs import ImageSampler
from genk8s_trainers.families.ebm.plane import FreshPoints, hit_rate
from genk8s_trainers.families.ebm.prepare import LabelledPreparer
from genk8s_trainers.families.ebm.terms import Member
from genk8s_trainers.families.ebm.upsampling import Upsampler
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.pixels import blank_pixels
from genk8s_trainers.viz.charts import scatter_png
from genk8s_trainers.viz.images import GRID_IMAGES, grid, png
from genk8s_trainers.viz.upscaled_files import GRID_FILE, input_files

log = logging.getLogger(__name__)

_PREFIX = "network."
_PLAIN: dict[str, Any] = {
    "labels": [],
    "shares": [],
    "operation": "product",
    "sampler": "reverse",
    "target_acceptance": None,
}
"""The sample settings of a preview, which composes nothing."""


class EbmTask(IndexedTask[EbmConfig]):
    import_settings = staticmethod(original_settings)

    def __init__(self, config: EbmConfig, derived: Mapping[str, Tensor]) -> None:
        super().__init__(config, derived)
        self.metadata = DataMetadata.of(derived)
        self._companions: list[Member] = []

    @classmethod
    def preparer(cls, config: EbmConfig) -> LabelledPreparer:
        return LabelledPreparer(config.data.image_size)

    @classmethod
    def derive(cls, config: EbmConfig) -> dict[str, Tensor]:
        if config.is_plane:
            names = list(PLANE_FACTORS[str(config.data.builtin)])
            return DataMetadata(FACTOR, [len(names)], names).as_derived()
        return ImageData(config).metadata().as_derived()

    @classmethod
    def made_up_data(cls, config: EbmConfig) -> MadeUpData | None:
        model, data = config.model, config.data
        if data.path is None and data.builtin:
            return None
        # The number of classes changes only a small table.
        sizes = model.num_classes or [len(data.class_names) or 2] * LABEL_SIZES[model.label_encoder]
        metadata = label_metadata(config, sizes)
        label = torch.zeros(len(metadata.limits) or 1, dtype=torch.float32 if None in metadata.limits else torch.int64)
        return MadeUpData({"pixels": blank_pixels(data.image_size), "label": label}, metadata.as_derived())

    @functools.cached_property
    def _images(self) -> ImageData:
        data = ImageData(self.config)
        data.check(self.metadata)
        return data

    def load_data(self) -> Dataset:
        if not self.config.is_plane:
            return self._images.train
        if list(PLANE_FACTORS[str(self.config.data.builtin)]) != self.metadata.names:
            raise UserError(f"This run learns {self.metadata.choices}. Keep its data.builtin, or choose another --out.")
        return FreshPoints(self.metadata.names)

    def load_held_out(self) -> Dataset | None:
        return FreshPoints(self.metadata.names) if self.config.is_plane else self._images.held_out or None

    def load_real_pictures(self) -> Dataset | None:
        return None if self.config.is_plane else self._images.train

    def build_model(self) -> nn.Module:
        return (PlaneDenoiser if self.config.is_plane else ImageDenoiser)(self.config, self.metadata)

    def sample_with(self, companions: Sequence[Companion]) -> None:
        for _, task, model in companions:
            assert isinstance(task, EbmTask) and isinstance(model, Denoiser)
            self._companions.append(Member(task.metadata, model))

    def sampler(self, model: nn.Module, **changes: object) -> ImageSampler:
        assert isinstance(model, Denoiser)
        return ImageSampler(self.config, [Member(self.metadata, model), *self._companions], **changes)

    def usual_count(self) -> int:
        if self.config.sample.input is not None:
            return len(self._input_files)
        return 1000 if self.config.is_plane else super().usual_count()

    @functools.cached_property
    def _input_files(self) -> list[SourceFile]:
        assert self.config.sample.input is not None and self.config.model.upscale_factor
        return input_files(self.config.sample.input, self.config.model.upscale_factor)

    def has_distinct_parts(self) -> bool:
        return self.config.sample.input is not None

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        sampler = self.sampler(model)
        if self.config.sample.input is not None:
            return Upsampler(self.config, sampler).of_files(self._input_files, indices)
        if self.config.model.upscale_factor:
            return self._restored(Upsampler(self.config, sampler), indices)
        return sampler.point_files(indices) if self.config.is_plane else sampler.image_files(indices)

    def _restored(self, upsampler: Upsampler, indices: range) -> Iterator[File]:
        for first in range(0, len(indices), self.config.sample.batch):
            numbers = indices[first : first + self.config.sample.batch]
            for number, pixels in zip(numbers, upsampler.of_batch(self._shown(numbers), numbers), strict=True):
                yield f"{number:06}.png", png(pixels.numpy())
        yield GRID_FILE, upsampler.grid()

    def _shown(self, numbers: Sequence[int]) -> Batch:
        """Images for an upsampler to restore. They are shuffled, because the data may be sorted by class."""
        if self.config.data.path is None and self.config.data.builtin is None:
            raise UserError("This upsampler has no images of its own. Add --input IMAGES, or data.path=IMAGES.")
        images, rng = self._images.held_out or self._images.train, np.random.default_rng(0)
        return images.batch(rng.permutation(len(images))[np.array(numbers) % len(images)], rng)

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        yield "samples.png", self._preview_points(model, batch) if self.config.is_plane else self._preview(model, batch)

    def _preview(self, model: nn.Module, batch: Batch) -> bytes:
        guidance, labels = self.config.preview.guidance, batch["label"][:GRID_IMAGES]
        sampler = self.sampler(model, **_PLAIN, guidance=self.config.sample.guidance if guidance is None else guidance)
        if self.config.model.upscale_factor:
            upsampler = Upsampler(self.config, sampler)
            upsampler.of_batch({name: values[:GRID_IMAGES] for name, values in batch.items()}, range(len(labels)))
            return upsampler.grid()
        batches = list(sampler.pixels(range(len(labels)), None if self.metadata.encoder == "none" else labels))
        captions = [caption for _, some in batches for caption in some]
        return png(grid(torch.cat([pixels for pixels, _ in batches]).numpy(), captions))

    def _preview_points(self, model: nn.Module, batch: Batch) -> bytes:
        panels = {}
        for name, points in zip(self.metadata.names, batch["points"].double().cpu().unbind(1), strict=True):
            panels[f"{name}: data"] = points.numpy()
            sampler = self.sampler(model, **_PLAIN | {"labels": [name]})
            panels[f"{name}: samples"] = sampler.points(len(points), "reverse")
        return scatter_png("Each density by reverse diffusion", panels)

    def score(self, model: nn.Module) -> Mapping[str, float]:
        if not (self.config.is_plane and (count := self.config.eval.count)):
            return {}
        sampler, operation = self.sampler(model), self.config.sample.operation
        samplers = dict.fromkeys(("reverse", sampler.sampler))
        return {f"hit_{name}": hit_rate(sampler.points(count, name), sampler.names, operation) for name in samplers}

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        if self.config.is_plane:
            raise UserError("This run draws 2D points, and no images. Leave out eval.reference.")
        sampler = self.sampler(model) if guidance is None else self.sampler(model, guidance=guidance)
        if self.config.model.upscale_factor:
            return Upsampler(self.config, sampler).of_batch(self._shown(indices.tolist()), indices.tolist())
        labels = None
        if self.metadata.encoder not in ("none", "class") and not self.config.sample.labels:
            # Positions and attributes cannot be cycled through like classes, so take the labels of real images.
            real = self._images.train
            labels = real.batch(indices % len(real), np.random.default_rng(0))["label"]
        return torch.cat([pixels for pixels, _ in sampler.pixels(indices.tolist(), labels)])

    @classmethod
    def derive_imported(cls, config: EbmConfig, weights: Weights) -> dict[str, Tensor]:
        if "labels" in weights.derived:
            return dict(weights.derived)
        if config.is_plane:
            return cls.derive(config)
        if config.model.label_encoder != "none" and not config.model.num_classes:
            raise UserError("Weights with labels need model.num_classes. Add it, or set model.label_encoder=none.")
        return label_metadata(config, config.model.num_classes).as_derived()

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        bare = dataclasses.replace(weights, expected=[name.removeprefix(_PREFIX) for name in weights.expected])
        return {_PREFIX + name: tensor for name, tensor in bare.network(self.config.sample.ema).items()}

    def export(self, weights: Weights) -> Weights:
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in weights.content.items()}
        settings = {f"sample.{key}": value for key, value in vars(self.config.sample).items() if key != "input"}
        if self.config.is_plane:
            settings |= {"data.builtin": self.config.data.builtin, "data.name": None}
        return Weights(tensors, {**weights.settings, **settings}, derived=self.derived)
