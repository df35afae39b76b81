"""The ebm family as the engine sees it."""

import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.engine.task import Batch, Companion, Dataset, File, Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.about import FACTOR, About
from genk8s_trainers.families.ebm.config import PLANE_FACTORS, EbmConfig
from genk8s_trainers.families.ebm.datasets import PictureData, about_labels
from genk8s_trainers.families.ebm.drawing import Artist
from genk8s_trainers.families.ebm.importing import original_settings
from genk8s_trainers.families.ebm.model import Denoiser, PictureDenoiser, PlaneDenoiser
from genk8s_trainers.families.ebm.plane import FreshPoints, hit_rate
from genk8s_trainers.families.ebm.preparer import LabelledPreparer
from genk8s_trainers.families.ebm.scatter import scatter_png
from genk8s_trainers.families.ebm.terms import Member
from genk8s_trainers.original import Original
from genk8s_trainers.pictures import GRID_PICTURES, grid, png
from genk8s_trainers.weights import Weights

log = logging.getLogger(__name__)

_PREFIX = "network."
_PLAIN: dict[str, Any] = {"labels": [], "operation": "product", "sampler": "reverse", "target_acceptance": None}
"""Sampling with nothing composed."""


class EbmTask(Task[EbmConfig]):
    def __init__(self, config: EbmConfig, derived: Mapping[str, Tensor]) -> None:
        super().__init__(config, derived)
        self.about = About.of(derived)
        self._companions: list[Member] = []

    @classmethod
    def preparer(cls, config: EbmConfig) -> LabelledPreparer:
        return LabelledPreparer(config.data.image_size)

    @classmethod
    def derive(cls, config: EbmConfig) -> dict[str, Tensor]:
        if config.is_plane:
            names = list(PLANE_FACTORS[str(config.data.builtin)])
            return About(FACTOR, [len(names)], names).as_derived()
        return PictureData(config).about().as_derived()

    @functools.cached_property
    def _pictures(self) -> PictureData:
        data = PictureData(self.config)
        data.check(self.about)
        return data

    def load_data(self) -> Dataset:
        if not self.config.is_plane:
            return self._pictures.train
        if list(PLANE_FACTORS[str(self.config.data.builtin)]) != self.about.names:
            raise UserError(f"This run learns {self.about.choices}. Keep its data.builtin, or choose another --out.")
        return FreshPoints(self.about.names)

    def load_held_out(self) -> Dataset | None:
        return FreshPoints(self.about.names) if self.config.is_plane else self._pictures.held_out or None

    def load_real_pictures(self) -> Dataset | None:
        return None if self.config.is_plane else self._pictures.train

    def build_model(self) -> nn.Module:
        return (PlaneDenoiser if self.config.is_plane else PictureDenoiser)(self.config, self.about)

    def sample_with(self, companions: Sequence[Companion]) -> None:
        for _, task, model in companions:
            assert isinstance(task, EbmTask) and isinstance(model, Denoiser)
            self._companions.append(Member(task.about, model))

    def artist(self, model: nn.Module, **changes: object) -> Artist:
        assert isinstance(model, Denoiser)
        return Artist(self.config, [Member(self.about, model), *self._companions], **changes)

    def usual_count(self) -> int:
        return 1000 if self.config.is_plane else super().usual_count()

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        return self.sample_part(model, range(count))

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        artist = self.artist(model)
        return artist.point_files(indices) if self.config.is_plane else artist.picture_files(indices)

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        yield "samples.png", self._preview_points(model, batch) if self.config.is_plane else self._preview(model, batch)

    def _preview(self, model: nn.Module, batch: Batch) -> bytes:
        guidance, labels = self.config.preview.guidance, batch["label"][:GRID_PICTURES]
        artist = self.artist(model, **_PLAIN, guidance=self.config.sample.guidance if guidance is None else guidance)
        batches = list(artist.pixels(range(len(labels)), None if self.about.encoder == "none" else labels))
        captions = [caption for _, some in batches for caption in some]
        return png(grid(torch.cat([pixels for pixels, _ in batches]).numpy(), captions))

    def _preview_points(self, model: nn.Module, batch: Batch) -> bytes:
        panels = {}
        for name, points in zip(self.about.names, batch["points"].double().cpu().unbind(1), strict=True):
            panels[f"{name}: data"] = points.numpy()
            panels[f"{name}: samples"] = self.artist(model, **_PLAIN | {"labels": [name]}).points(
                len(points), "reverse"
            )
        return scatter_png("Each density by reverse diffusion", panels)

    def score(self, model: nn.Module) -> Mapping[str, float]:
        if not (self.config.is_plane and (count := self.config.eval.count)):
            return {}
        artist, operation = self.artist(model), self.config.sample.operation
        samplers = dict.fromkeys(("reverse", artist.sampler))
        return {f"hit_{name}": hit_rate(artist.points(count, name), artist.names, operation) for name in samplers}

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        artist = self.artist(model) if guidance is None else self.artist(model, guidance=guidance)
        labels = None
        if self.about.encoder not in ("none", "class") and not self.config.sample.labels:
            # Such labels cannot be taken in turn, so those of real pictures stand in.
            real = self._pictures.train
            labels = real.batch(indices % len(real), np.random.default_rng(0))["label"]
        return torch.cat([pixels for pixels, _ in artist.pixels(indices.tolist(), labels)])

    @classmethod
    def import_settings(cls, original: Original) -> Mapping[str, Any]:
        return original_settings(original)

    @classmethod
    def derive_imported(cls, config: EbmConfig, weights: Weights) -> dict[str, Tensor]:
        if "labels" in weights.derived:
            return dict(weights.derived)
        if config.is_plane:
            return cls.derive(config)
        if config.model.label_encoder != "none" and not config.model.num_classes:
            raise UserError("Weights with labels need model.num_classes. Add it, or set model.label_encoder=none.")
        return about_labels(config, config.model.num_classes).as_derived()

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        return {_PREFIX + name.removeprefix(_PREFIX): tensor for name, tensor in weights.tensors.items()}

    def export(self, weights: Weights) -> Weights:
        tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in weights.content.items()}
        settings = {f"sample.{key}": value for key, value in vars(self.config.sample).items()}
        if self.config.is_plane:
            settings |= {"data.builtin": self.config.data.builtin, "data.name": None}
        return Weights(tensors, {**weights.settings, **settings}, derived=self.derived)
