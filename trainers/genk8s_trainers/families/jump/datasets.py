"""Training sets: sparse rows held in memory, and images read from their shards."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from scipy import sparse

from genk8s_trainers.data import PreparedData, Records, open_data
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.errors import UserError
from genk8s_trainers.families import RecordDataset
from genk8s_trainers.families.jump.builtin import builtin_table
from genk8s_trainers.families.jump.config import JumpConfig
from genk8s_trainers.families.jump.data_config import SmoothConfig
from genk8s_trainers.families.jump.metadata import IMAGES, TABLE, DataMetadata
from genk8s_trainers.families.jump.prepare import JumpPreparer
from genk8s_trainers.families.jump.sources.table import Matrix

Indices = NDArray[np.int64]
Floats = NDArray[np.float32]

_IMAGES_FOR_MEAN = 2048
_HELD_OUT_SEED = 1000


@dataclasses.dataclass
class Rows:
    """A table's splits in the user's units."""

    train: Matrix
    held_out: Matrix
    info: Mapping[str, Any]
    fingerprint: str

    def metadata(self, config: JumpConfig) -> DataMetadata:
        width, values, columns = self.train.shape[1], self.train.data, self.train.indices
        if not len(values):
            raise UserError("Every training value is 0, so there is nothing to learn. Check data.path.")
        whole = np.bincount(columns[values % 1 != 0], minlength=width) == 0
        metadata = DataMetadata(self.info["form"], [width], list(self.info["names"]), whole.tolist())
        if metadata.form != TABLE:
            metadata.whole = [bool(whole.all())]
        metadata.floor = 0.0 if values.min() >= 0 else None
        if metadata.form == TABLE:
            np.minimum.at(gaps := np.full(width, np.finfo(np.float32).max), columns, np.abs(values))
            metadata.gaps = gaps.tolist()
        if config.data.binary or self.info.get("builtin") in ("beta", "cat"):
            metadata.ceiling = 1.0
        if config.data.rescale and not config.diffusion.bits:
            # Scale by the geometric mean of the non-zero values, which is robust to sparsity and to heavy tails.
            logs = np.bincount(columns, np.log(np.abs(values)), width)
            metadata.scales = np.exp(logs / np.bincount(columns, minlength=width).clip(min=1)).tolist()
        return metadata


class RowSet:
    def __init__(self, matrix: Matrix, metadata: DataMetadata, config: JumpConfig, fingerprint: str) -> None:
        self.fingerprint, self._config = fingerprint, config
        self.matrix = matrix.copy() if metadata.scales else matrix
        if metadata.scales:
            self.matrix.data /= np.asarray(metadata.scales, np.float32)[matrix.indices]

    def __len__(self) -> int:
        return int(self.matrix.shape[0])

    def batch(self, indices: Indices, rng: np.random.Generator) -> Batch:
        return {"x": torch.from_numpy(_smoothed(self.matrix[indices].toarray(), self._config, rng))}


class ImageSet(RecordDataset):
    records: Records

    def __init__(self, records: Records, info: Mapping[str, Any], config: JumpConfig) -> None:
        self.records, self._config = records, config
        self._flips = info["layout"] in ("cifar10", "celeba") if config.data.hflip is None else config.data.hflip

    def pixels(self, indices: Indices) -> NDArray[np.uint8]:
        """Read these images as [count, channels, height, width]."""
        records = self.records.read(indices)
        if "bits" in self.records.fields:
            return np.unpackbits(np.stack([record["bits"] for record in records]), axis=-1) * np.uint8(255)
        return np.stack([record["pixels"] for record in records])

    def batch(self, indices: Indices, rng: np.random.Generator) -> Batch:
        pixels = self.pixels(indices)
        if self._flips:
            pixels = np.where(rng.random((len(pixels), 1, 1, 1)) < 0.5, pixels[..., ::-1], pixels)
        low, high = pixel_range(self._config)
        x = _smoothed(pixels.astype(np.float32), self._config, rng)
        return {"x": torch.from_numpy(x) * (high - low) / 255 + low}

    def mean(self) -> float:
        """Estimate the mean absolute value from evenly spaced images."""
        spread = np.linspace(0, len(self) - 1, min(len(self), _IMAGES_FOR_MEAN)).astype(np.int64)
        parts = np.array_split(spread, -(-len(spread) // 32))
        return float(np.mean([self.batch(part, np.random.default_rng(0))["x"].abs().mean() for part in parts]))


@dataclasses.dataclass
class RealImages:
    images: ImageSet

    def __len__(self) -> int:
        return len(self.images)

    def batch(self, indices: Indices, rng: np.random.Generator) -> Batch:
        return {"pixels": torch.from_numpy(self.images.pixels(indices)).expand(-1, 3, -1, -1).permute(0, 2, 3, 1)}


class Data:
    """The data that the config names: built-in or prepared, and rows or images."""

    def __init__(self, config: JumpConfig) -> None:
        self._config = config
        self._prepared = None if config.data.chosen_builtin else open_data(config, JumpPreparer(config.data))

    @property
    def has_images(self) -> bool:
        return self._prepared is not None and self._prepared.info["form"] == IMAGES

    @property
    def layout(self) -> str | None:
        return self._prepared.info["layout"] if self._prepared else None

    def metadata(self) -> DataMetadata:
        if self._prepared and self.has_images:
            return DataMetadata(IMAGES, list(self._prepared.info["shape"]))
        return self.rows.metadata(self._config)

    def images(self, held_out: bool = False) -> ImageSet:
        assert self._prepared
        return ImageSet(
            self._prepared.held_out if held_out else self._prepared.train, self._prepared.info, self._config
        )

    @functools.cached_property
    def rows(self) -> Rows:
        data = self._config.data
        rows = _stored_rows(self._prepared) if self._prepared else _builtin_rows(self._config)
        if data.tf_idf:
            # Document frequencies count both splits, because the original holds nothing out.
            weighted = tf_idf(sparse.vstack([rows.train, rows.held_out], format="csr"))
            rows.train, rows.held_out = weighted[: rows.train.shape[0]], weighted[rows.train.shape[0] :]
        if data.binary:
            rows.train, rows.held_out = ((split > 0).astype(np.float32) for split in (rows.train, rows.held_out))
        return rows


def pixel_range(config: JumpConfig) -> tuple[int, int]:
    return {"0-1": (0, 1), "norm": (-1, 1), "raw": (0, 255)}[config.data.out_type]


def tf_idf(counts: Matrix) -> Matrix:
    rarity = np.log(counts.shape[0] / np.bincount(counts.indices, minlength=counts.shape[1]).clip(min=1))
    lengths = np.repeat(counts.sum(axis=1).clip(min=1), np.diff(counts.indptr))
    weighted = counts.astype(np.float32)
    weighted.data = (counts.data / lengths * rarity[counts.indices]).astype(np.float32)
    weighted.eliminate_zeros()
    return weighted


def _stored_rows(data: PreparedData) -> Rows:
    def matrix(records: Records) -> Matrix:
        columns, values, ends = bytearray(), bytearray(), np.zeros(len(records) + 1, np.int64)
        for number, record in enumerate(records.scan(), 1):
            columns += record["columns"].data
            values += record["values"].data
            ends[number] = len(values) // 4
        content = np.frombuffer(values, "<f4"), np.frombuffer(columns, "<i4"), ends
        return sparse.csr_array(content, shape=(len(records), *data.info["shape"]))

    return Rows(matrix(data.train), matrix(data.held_out), data.info, data.fingerprint)


def _builtin_rows(config: JumpConfig) -> Rows:
    name, settings = str(config.data.builtin), config.data.synthetic
    table = builtin_table(name, settings)
    if name == "digits":
        is_held = np.random.default_rng(0).random(table.values.shape[0]) < config.data.held_out
        train, held_out = table.values[np.flatnonzero(~is_held)], table.values[np.flatnonzero(is_held)]
        decisive: object = config.data.held_out
    else:
        # Held-out values are drawn with another seed, so that training keeps exactly the original's values.
        unseen = dataclasses.replace(settings, seed=settings.seed + _HELD_OUT_SEED)
        train, held_out, decisive = table.values, builtin_table(name, unseen).values, dataclasses.asdict(settings)
    info = {"form": TABLE, "names": table.names, "builtin": name, "synthetic": dataclasses.asdict(settings)}
    fingerprint = xxhash.xxh3_64_hexdigest(json.dumps([name, decisive]).encode())
    return Rows(train.astype(np.float32), held_out.astype(np.float32), info, fingerprint)


def _smoothed(x: Floats, config: JumpConfig, rng: np.random.Generator) -> Floats:
    smooth: SmoothConfig = config.data.smooth
    if not smooth.bandwidth:
        return x
    noise = rng.uniform(-1, 1, x.shape) if smooth.type == "uniform" else rng.standard_normal(x.shape)
    noisy = x + smooth.bandwidth * noise
    if smooth.clip_range:
        low, high = smooth.clip_range
        folded = high - np.abs((noisy - low) % (2 * (high - low)) - (high - low))
        noisy = folded if smooth.boundary == "reflect" else noisy.clip(low, high)
    # Jumps use the values as Poisson rates, which cannot be negative.
    return (noisy.clip(min=0) if config.diffusion.is_jump else noisy).astype(np.float32)
