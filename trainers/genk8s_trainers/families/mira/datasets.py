"""Samples of objects: an input view, and the views that its reconstruction is compared with."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from genk8s_trainers.data import Record, open_data
from genk8s_trainers.data.images import Pixels
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.families import RecordDataset, RecordList
from genk8s_trainers.families.mira.cameras import Array, Window, as_source, cropped, rays_of
from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.families.mira.prepare import ObjectPreparer, ShapePreparer, random_cameras
from genk8s_trainers.families.mira.views import WHOLE, pack, resized, unpack
from genk8s_trainers.utils.cache_dir import cache_folder

Indices = NDArray[np.int64]
Sample = dict[str, Array]

_WIDEST_CROP = 4 / 3


@dataclasses.dataclass
class Objects(RecordDataset):
    """One fixed sample for each object: its first view is the input, and other views, uncropped, are the targets."""

    config: MiraConfig

    def batch(self, indices: Indices, rng: np.random.Generator | None = None) -> Batch:
        return _stacked([self._sample(record) for record in self.records.read(indices)])

    def _sample(self, record: Record) -> Sample:
        others = np.resize(np.arange(1, len(record["cameras"])), self.config.eval.views).tolist()
        return {
            "source": resized(unpack(record, 0), self.config.encoder.source_size)[..., :3],
            "source_camera": as_source(record["cameras"][0]),
            "cameras": record["cameras"][others],
            "targets": np.stack([resized(unpack(record, number), self.config.render.size) for number in others]),
        }


@dataclasses.dataclass
class TrainingViews(RecordDataset):
    """An epoch takes each object `data.views_per_object` times, with each of its views in turn as the input."""

    config: MiraConfig

    def __len__(self) -> int:
        return len(self.records) * self.config.data.views_per_object

    def batch(self, indices: Indices, rng: np.random.Generator) -> Batch:
        numbers, turns = np.divmod(indices, self.config.data.views_per_object)
        records = self.records.read(numbers)
        return _stacked([self._sample(record, turn, rng) for record, turn in zip(records, turns, strict=True)])

    def _sample(self, record: Record, turn: int, rng: np.random.Generator) -> Sample:
        config, count = self.config, len(record["cameras"])
        # Views repeat only if the data were prepared for fewer than are now asked for.
        numbers = (turn + np.resize([0, *rng.permutation(np.arange(1, count))], config.data.views)) % count
        views = [unpack(record, number) for number in numbers]
        windows = [_random_window(config.data.min_crop_area, rng) for _ in numbers]
        cameras = [cropped(record["cameras"][number], window) for number, window in zip(numbers, windows, strict=True)]
        patches = [
            self._patch(resized(view, config.render.size, window), camera, rng)
            for view, window, camera in zip(views, windows, cameras, strict=True)
        ]
        return {
            "source": resized(views[0], config.encoder.source_size, windows[0])[..., :3],
            "source_camera": as_source(cameras[0]),
            "cameras": np.stack([camera for _, camera in patches]),
            "targets": np.stack([pixels for pixels, _ in patches]),
        }

    def _patch(self, view: Pixels, camera: Array, rng: np.random.Generator) -> tuple[Pixels, Array]:
        """Take every n-th pixel of a random square, and the camera whose rays pass through those pixels' centres."""
        loss, size = self.config.loss, len(view)
        if loss.patch_size is None:
            return view, camera
        side, stride = loss.patch_size, loss.patch_stride
        left, top = rng.integers(size - (side - 1) * stride, size=2)
        window = np.array([left + (1 - stride) / 2, top + (1 - stride) / 2, side * stride, side * stride]) / size
        return view[top::stride, left::stride][:side, :side], cropped(camera, window.tolist())


def open_objects(config: MiraConfig) -> tuple[Objects, Objects]:
    """The training objects and the held-out ones."""
    settings = config.data
    if settings.path is None and settings.builtin == "balls":
        balls = list(_balls(config))
        first = len(balls) - int(len(balls) * settings.held_out)
        train, held_out = (RecordList(part, f"{len(part)} balls") for part in (balls[:first], balls[first:]))
        return Objects(train, config), Objects(held_out, config)
    if settings.path is None and settings.builtin:
        nowhere = dataclasses.replace(settings, path=str(cache_folder("made-up shapes")))
        data = open_data(dataclasses.replace(config, data=nowhere), ShapePreparer(config))
    else:
        data = open_data(config, ObjectPreparer(config))
    return Objects(data.train, config), Objects(data.held_out, config)


def made_up_sample(config: MiraConfig) -> Batch:
    views = TrainingViews(RecordList([next(_balls(config))], "a ball"), config)
    return {name: values[0] for name, values in views.batch(np.arange(1), np.random.default_rng(0)).items()}


def _balls(config: MiraConfig) -> Iterator[Record]:
    """Render balls that are centred on the origin, each in one flat colour."""
    rng, size = np.random.default_rng(0), config.data.image_size
    for _ in range(config.data.builtin_count):
        radius, colour = rng.uniform(0.3, 0.5), rng.integers(200, size=3)
        cameras = random_cameras(config.data, rng)
        hits = torch.linalg.cross(*rays_of(torch.from_numpy(cameras), size)).norm(dim=-1).numpy() < radius
        views = np.where(hits.reshape(-1, size, size, 1), [*colour, 255], [255, 255, 255, 0]).astype(np.uint8)
        yield pack(list(views), cameras)


def _random_window(least_area: float, rng: np.random.Generator) -> Window:
    if least_area == 1:
        return WHOLE
    area = rng.uniform(least_area, 1)
    # Limit the aspect ratio, so that a crop of this area still fits inside the image.
    aspect = math.exp(rng.uniform(-1, 1) * math.log(min(_WIDEST_CROP, 1 / area)))
    width, height = min(1, math.sqrt(area * aspect)), min(1, math.sqrt(area / aspect))
    return rng.uniform(0, 1 - width), rng.uniform(0, 1 - height), width, height


def _stacked(samples: Sequence[Sample]) -> Batch:
    return {name: torch.from_numpy(np.stack([sample[name] for sample in samples])) for name in samples[0]}
