"""The vq family's `Task`, through which the engine trains, samples and scores the tokenizer."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn

from genk8s_trainers.data import Record, Source, open_data
from genk8s_trainers.data.images import IMAGE_SUFFIXES, PicturePreparer, Pixels, ValueRange
from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.data.images.crops import center_crop, random_crop
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.families import RecordDataset, RecordList
from genk8s_trainers.families.vq.config import VqConfig, VqDataConfig
from genk8s_trainers.families.vq.convert import original_settings, original_tensors
from genk8s_trainers.families.vq.discriminator import Discriminator
from genk8s_trainers.families.vq.model import Autoencoder
from genk8s_trainers.families.vq.reseeding import Reseeder
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.pixels import blank_pixels
from genk8s_trainers.networks.tokenizers.llamagen import TRAINING_PARTS, USAGE_BUFFER, tokenizer_tensors
from genk8s_trainers.scoring.lpips import Lpips
from genk8s_trainers.viz.images import GRID_IMAGES, grid, png, readable_files

_USAGE_BUFFER_LENGTH = 65536
_IMAGENET_IMAGES = 1_281_167


@dataclasses.dataclass
class Crops(RecordDataset):
    """Square crops of the images: random ones for training, and otherwise centre crops."""

    settings: VqDataConfig
    is_random: bool = False
    subset: NDArray[np.int64] | None = None
    """The records that this dataset is limited to. None takes all of them."""

    def __len__(self) -> int:
        return len(self.records if self.subset is None else self.subset)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        if not self.is_random:
            return {"pixels": self.middles(indices)}
        size, enlarge = self.settings.image_size, self.settings.crop_range
        return {"pixels": _stack(random_crop(image, size, enlarge, rng) for image in self._images(indices))}

    def middles(self, indices: NDArray[np.int64]) -> Tensor:
        return _stack(center_crop(image, self.settings.image_size) for image in self._images(indices))

    def _images(self, indices: NDArray[np.int64]) -> Iterator[Image.Image]:
        records = self.records.read(indices if self.subset is None else self.subset[indices])
        return (Image.fromarray(record["pixels"]) for record in records)


class VqTask(IndexedTask[VqConfig]):
    import_settings = staticmethod(original_settings)

    @classmethod
    def preparer(cls, config: VqConfig) -> PicturePreparer:
        preparer = PicturePreparer(math.ceil(config.data.image_size * config.data.crop_range))
        preparer.class_use = "kept"
        return preparer

    @classmethod
    def made_up_data(cls, config: VqConfig) -> MadeUpData | None:
        data = config.data
        if data.path is None and data.builtin:
            return None
        size = _IMAGENET_IMAGES if data.name == "imagenet" else None
        return MadeUpData({"pixels": blank_pixels(data.image_size)}, size=size)

    @functools.cached_property
    def _splits(self) -> tuple[Crops, Crops]:
        """The training images and the held-out ones."""
        settings = self.config.data
        if settings.path is not None or not settings.builtin:
            data = open_data(self.config, self.preparer(self.config))
            return Crops(data.train, settings), Crops(data.held_out, settings)
        records: list[Record] = [{"pixels": pixels} for pixels in builtin_images(settings.builtin).pixels]
        cut = len(records) - int(len(records) * settings.held_out)
        train, held_out = (RecordList(p, f"{settings.builtin} {len(p)}") for p in (records[:cut], records[cut:]))
        return Crops(train, settings), Crops(held_out, settings)

    @property
    def _shown(self) -> Crops:
        """The images that are scored and sampled: the held-out ones if there are any."""
        return self._splits[1] or self._splits[0]

    def load_data(self) -> Dataset:
        return dataclasses.replace(self._splits[0], is_random=True)

    def load_held_out(self) -> Dataset | None:
        return self._splits[1] or None

    @functools.cached_property
    def _compared(self) -> Crops:
        """Up to `eval.count` of the shown images, to be scored against their own reconstructions."""
        subset = np.sort(_mixed(len(self._shown))[: self.config.eval.count])
        return dataclasses.replace(self._shown, subset=subset)

    def load_real_pictures(self) -> Dataset:
        return self._compared

    def drawn_count(self) -> int:
        # An image has only one reconstruction. Repeats would be each other's nearest neighbours, and make recall 0.
        return len(self._compared)

    def build_model(self) -> nn.Module:
        config, model = self.config, Autoencoder(self.config.model)
        if config.loss.lpips_weight:
            model.lpips, model.lpips_weight = Lpips(config.lpips, config.loss.lpips_net), config.loss.lpips_weight
        if config.adversarial.enabled:
            model.discriminator = Discriminator(config.adversarial)
        if config.reseed.enabled:
            model.reseeder = Reseeder(model.raw_codebook, config.reseed.patience)
        return model

    def phase_parameters(self, model: nn.Module) -> dict[str, Iterable[nn.Parameter]] | None:
        if not isinstance(model.discriminator, Discriminator):
            return None
        # The engine copies the state of each phase but the last, so the small network goes first.
        own = set(model.discriminator.parameters())
        return {"discriminator": own, "tokenizer": set(model.parameters()) - own}

    def only_trains(self, name: str) -> bool:
        return name.startswith(TRAINING_PARTS)

    def begin_step(self, model: nn.Module, step: int) -> None:
        assert isinstance(model, Autoencoder)
        if model.discriminator is not None:
            model.discriminator.begin_step(step)
        if model.reseeder is not None:
            model.reseeder.reseed(model.raw_codebook)

    def measure(self, model: nn.Module, batch: Batch) -> Mapping[str, Tensor]:
        errors = (_reconstruct(model, batch["pixels"]).float() - batch["pixels"]).square().mean((1, 2, 3))
        # Clamp the error at the variance of rounding, 1/12, so that a perfect image has a finite PSNR.
        psnr = 10 * (255**2 / errors.clamp(min=1 / 12)).log10().mean()
        return {name: value for name, value in model(**batch).items() if name != "batch_usage"} | {"psnr": psnr}

    def score(self, model: nn.Module) -> Mapping[str, float]:
        assert isinstance(model, Autoencoder)
        crops, used = self._shown, torch.zeros(model.vocab_size, device=model.device)
        indices, batch = _mixed(len(crops))[: self.config.eval.held_out_count], self.config.eval.batch
        for first in range(0, len(indices), batch):
            used[model.encode(crops.middles(indices[first : first + batch]).to(used.device))] = 1
        return {"codebook_usage": float(used.mean())} if len(indices) else {}

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        return _reconstruct(model, self._compared.middles(indices))

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        originals, pairs, number = self._originals(indices), list[Pixels](), iter(indices)
        while batch := list(itertools.islice(originals, self.config.sample.batch)):
            for original, copy in zip(batch, _reconstruct(model, _stack(batch)).cpu().numpy(), strict=True):
                yield f"{next(number):06}.png", png(copy)
                if len(pairs) < GRID_IMAGES:
                    pairs += [original, copy]
        if pairs:
            yield "grid.png", _side_by_side(pairs)

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        copies = torch.cat([_reconstruct(model, part) for part in batch["pixels"].split(self.config.sample.batch)])
        pairs = torch.stack([batch["pixels"], copies], 1).flatten(0, 1)
        yield "reconstruction.png", _side_by_side(list(pairs.cpu().numpy()))

    def _originals(self, indices: range) -> Iterator[Pixels]:
        if self.config.sample.input is None:
            crops = self._shown
            order = _mixed(len(crops))
            return (crops.middles(order[[index % len(order)]])[0].numpy() for index in indices)
        files = Source(self.config.sample.input).files(IMAGE_SUFFIXES)
        images = readable_files(files, ValueRange(self.config.data.value_range, files))
        wanted = itertools.islice(images, indices.start, indices.stop, indices.step)
        return (center_crop(image, self.config.data.image_size) for _, image in wanted)

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        return original_tensors(weights, self.config.sample.ema) | dict(weights.derived)

    def export(self, weights: Weights) -> Weights:
        tensors = {**tokenizer_tensors(weights.tensors), USAGE_BUFFER: torch.zeros(_USAGE_BUFFER_LENGTH)}
        recipe = {"data.image_size": self.config.data.image_size, "loss.lpips_weight": self.config.loss.lpips_weight}
        # Re-seeding's state is small, and in the metadata the original never sees it.
        state = {name: tensor for name, tensor in weights.tensors.items() if name.startswith("reseeder.")}
        return Weights(tensors, {**weights.settings, **recipe}, derived=state)


def _stack(images: Iterable[Pixels]) -> Tensor:
    return torch.from_numpy(np.stack(list(images)))


def _mixed(length: int) -> NDArray[np.int64]:
    """Return a fixed shuffled order, because the data are sorted by class and a prefix would miss most classes."""
    return np.random.default_rng(0).permutation(length)


def _reconstruct(model: nn.Module, pixels: Tensor) -> Tensor:
    assert isinstance(model, Autoencoder)
    return model.decode(model.encode(pixels.to(model.device)))


def _side_by_side(pairs: list[Pixels]) -> bytes:
    return png(grid(pairs, ["original", "decoded"] * (len(pairs) // 2), 2 * math.ceil(math.sqrt(len(pairs) / 4))))
