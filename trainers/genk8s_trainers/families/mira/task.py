"""MIRA's `Task`, through which the engine trains, samples and scores it."""

import functools
import logging
import operator
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from genk8s_trainers.data import Source, SourceFile
from genk8s_trainers.data.images import IMAGE_SUFFIXES, ValueRange
from genk8s_trainers.engine.batches import on_device
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.cameras import as_source, cameras_of, looking_at_origin
from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.families.mira.convert import original_settings, trained_tensors
from genk8s_trainers.families.mira.datasets import Objects, TrainingViews, made_up_sample, open_objects
from genk8s_trainers.families.mira.encoders import Clip, build_encoder
from genk8s_trainers.families.mira.model import Reconstructor, as_images, perceptual_distance
from genk8s_trainers.families.mira.outputs import object_files, preview_files
from genk8s_trainers.families.mira.prepare import ObjectPreparer
from genk8s_trainers.families.mira.views import squared
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.scoring.fidelity import psnr, ssim
from genk8s_trainers.scoring.lpips import Lpips
from genk8s_trainers.viz.images import readable_files

log = logging.getLogger(__name__)

_EXPORTED = (
    *("data.focal_length", "data.principal_point", "data.distance", "render.size", "render.samples_per_ray"),
    *("loss.lpips_weight", "loss.lpips_net"),
)


class MiraTask(IndexedTask[MiraConfig]):
    preparer = staticmethod(ObjectPreparer)
    import_settings = staticmethod(original_settings)

    @classmethod
    def made_up_data(cls, config: MiraConfig) -> MadeUpData:
        """Also for the built-in objects, which take long to render."""
        data = config.data
        objects = data.builtin_count - int(data.builtin_count * data.held_out)
        size = objects * data.views_per_object if data.builtin and data.path is None else None
        return MadeUpData(made_up_sample(config), size=size)

    @functools.cached_property
    def _splits(self) -> tuple[Objects, Objects]:
        return open_objects(self.config)

    @property
    def _shown(self) -> Objects:
        """The objects of previews and samples: the held-out ones if there are any."""
        return self._splits[1] or self._splits[0]

    def load_data(self) -> Dataset:
        return TrainingViews(self._splits[0].records, self.config)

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
        """Preview whole views. `batch` is ignored, as its crops of training objects say little about new views."""
        assert isinstance(model, Reconstructor)
        whole = self._shown.batch(np.arange(min(self.config.preview.count, len(self._shown))))
        return preview_files(model, on_device(whole, model.device), self.config)

    @functools.cached_property
    def _input_files(self) -> list[SourceFile]:
        location = self.config.sample.input
        return [] if location is None else Source(location).files(IMAGE_SUFFIXES)

    def usual_count(self) -> int:
        return len(self._input_files) or super().usual_count()

    def has_distinct_parts(self) -> bool:
        return True

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        if count < len(self._input_files):
            log.warning("Taking the first %d of %d images. For more, raise --count.", count, len(self._input_files))
        return super().sample(model, count)

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        assert isinstance(model, Reconstructor)
        for number, source, camera in self._given(indices) if self._input_files else self._held_out(indices):
            yield from object_files(f"{number:06}", model, source, camera, self.config)

    def _held_out(self, indices: range) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each object's number, input image and camera. It stops early if there are too few objects."""
        if self.config.data.path is None and not self.config.data.builtin:
            raise UserError("This run has no data to take an image from. Give one with --input image.png.")
        for number in range(len(self._shown))[indices.start : indices.stop]:
            batch = self._shown.batch(np.array([number]))
            yield number, batch["source"][0], batch["source_camera"][0]

    def _given(self, indices: range) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield the user's images. A broken file keeps its number, so that a part need not decode earlier files."""
        config, files = self.config, self._input_files[indices.start : indices.stop]
        numbers = {id(file): number for number, file in enumerate(files, indices.start)}
        pose = looking_at_origin([config.sample.camera])
        camera = torch.from_numpy(as_source(cameras_of(pose, config.data.focal_length, config.data.principal_point))[0])
        value_range = ValueRange(config.data.value_range, self._input_files)
        for file, image in readable_files(files, value_range, has_more=len(files) < len(self._input_files)):
            log.info("Object %06d is %r", numbers[id(file)], file.name)
            yield numbers[id(file)], torch.from_numpy(squared(image, config.encoder.source_size)), camera

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        return trained_tensors(weights, self.config.sample.ema)

    def export(self, weights: Weights) -> Weights:
        """Also export the camera, render and sample settings, which an import would otherwise take from a preset."""
        config = self.config
        settings = {f"sample.{key}": value for key, value in vars(config.sample).items() if key not in ("input", "ema")}
        settings |= {key: operator.attrgetter(key)(config) for key in _EXPORTED}
        return Weights(weights.content, {**weights.settings, **settings})


def _overlap(ours: Tensor, theirs: Tensor) -> Tensor:
    """The intersection over the union of each pair. Two empty silhouettes agree."""
    union = (ours | theirs).flatten(1).sum(1)
    return ((ours & theirs).flatten(1).sum(1) / union).where(union > 0, 1)
