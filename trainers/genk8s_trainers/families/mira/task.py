"""MIRA as the engine sees it."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genk8s_trainers.data import Source
from genk8s_trainers.data.images import PICTURE_SUFFIXES
from genk8s_trainers.engine.loader import on_device
from genk8s_trainers.engine.task import Batch, Dataset, File, Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.cameras import as_source, cameras_of, looking_at_origin
from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.families.mira.datasets import Objects, TrainingViews, open_objects
from genk8s_trainers.families.mira.encoders import Clip, build_encoder
from genk8s_trainers.families.mira.importing import original_settings, trained_tensors
from genk8s_trainers.families.mira.model import Reconstructor, as_images, perceptual_distance
from genk8s_trainers.families.mira.preparing import ObjectPreparer
from genk8s_trainers.families.mira.results import object_files, preview_files
from genk8s_trainers.families.mira.views import squared
from genk8s_trainers.original import Original
from genk8s_trainers.pictures import readable_pictures
from genk8s_trainers.scoring.fidelity import psnr, ssim
from genk8s_trainers.scoring.lpips import Lpips
from genk8s_trainers.weights import Weights


class MiraTask(Task[MiraConfig]):
    @classmethod
    def preparer(cls, config: MiraConfig) -> ObjectPreparer:
        return ObjectPreparer(config)

    @functools.cached_property
    def _splits(self) -> tuple[Objects, Objects]:
        return open_objects(self.config)

    @property
    def _shown(self) -> Objects:
        """The objects of previews and samples: the held-out ones if there are any."""
        return self._splits[1] or self._splits[0]

    def load_data(self) -> Dataset:
        return TrainingViews(self._splits[0])

    def load_held_out(self) -> Dataset | None:
        return self._splits[1] or None

    def build_model(self) -> nn.Module:
        return Reconstructor(self.config, build_encoder(self.config.encoder))

    @functools.cached_property
    def _lpips(self) -> Lpips | None:
        return Lpips(self.config.lpips, self.config.loss.lpips_net) if self.config.scores_lpips() else None

    @functools.cached_property
    def _clip(self) -> Clip | None:
        return Clip(self.config.eval.clip) if self.config.eval.clip else None

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        assert isinstance(model, Reconstructor)
        planes = model.planes(batch["source"], batch["source_camera"])
        views = model.renderer(planes, batch["cameras"], self.config.render.size)
        images = views.rgb.flatten(0, 1).clamp(0, 1)
        targets, silhouettes = as_images(batch["targets"]).flatten(0, 1).split([3, 1], 1)
        scores = {
            "psnr": psnr(images, targets, 1),
            "ssim": ssim(images, targets, 1),
            "silhouette_iou": _overlap(views.opacity.flatten(0, 1) > 0.5, silhouettes > 0.5),
        }
        if self._lpips:
            scores["lpips"] = perceptual_distance(self._lpips.to(model.device), images, targets)
        if self._clip:
            scores["clip_similarity"] = self._clip.to(model.device)(images, targets)
        return {name: values.mean() for name, values in scores.items()}

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        """Not of `batch`: it holds crops and patches of training objects, which say little about new views."""
        assert isinstance(model, Reconstructor)
        whole = self._shown.batch(np.arange(min(self.config.preview.count, len(self._shown))))
        return preview_files(model, on_device(whole, model.device), self.config)

    def usual_count(self) -> int:
        location = self.config.sample.input
        return len(Source(location).files(PICTURE_SUFFIXES)) if location else super().usual_count()

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        return self.sample_part(model, range(count))

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        assert isinstance(model, Reconstructor)
        for number, (source, camera) in zip(indices, self._inputs(indices), strict=False):
            yield from object_files(f"{number:06}", model, source, camera, self.config)

    def _inputs(self, indices: range) -> Iterator[tuple[Tensor, Tensor]]:
        """Pictures with their cameras. They end early if there are fewer than asked for."""
        config = self.config
        if config.sample.input is None:
            if config.data.path is None and not config.data.builtin:
                raise UserError("This run has no data to take a picture from. Give one with --input picture.png.")
            batches = (self._shown.batch(np.array([index])) for index in indices if index < len(self._shown))
            return ((batch["source"][0], batch["source_camera"][0]) for batch in batches)
        pose = looking_at_origin([config.sample.camera])
        camera = torch.from_numpy(as_source(cameras_of(pose, config.data.focal_length, config.data.principal_point))[0])
        pictures = readable_pictures(Source(config.sample.input).files(PICTURE_SUFFIXES))
        wanted = itertools.islice(pictures, indices.start, indices.stop, indices.step)
        return ((torch.from_numpy(squared(picture, config.encoder.source_size)), camera) for picture in wanted)

    @classmethod
    def import_settings(cls, original: Original) -> Mapping[str, Any]:
        return original_settings(original)

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        return trained_tensors(weights)


def _overlap(ours: Tensor, theirs: Tensor) -> Tensor:
    """The intersection over the union of each pair. Two empty silhouettes agree."""
    union = (ours | theirs).flatten(1).sum(1)
    return ((ours & theirs).flatten(1).sum(1) / union).where(union > 0, 1)
