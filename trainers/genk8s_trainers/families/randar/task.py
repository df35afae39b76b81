"""RandAR's `Task`, through which the engine trains, samples and scores it."""

import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping
from math import isqrt

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.data import PreparedData, open_data
from genk8s_trainers.data.images import ValueRange
from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.config import RandarConfig
from genk8s_trainers.families.randar.convert import original_settings
from genk8s_trainers.families.randar.datasets import Decoded, InMemory, StoredCodes
from genk8s_trainers.families.randar.metadata import (
    Coding,
    DataMetadata,
    check_kind,
    configured_tokenizer,
    find_tokenizer,
)
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.families.randar.outputs import ImageSampler, chosen_labels
from genk8s_trainers.families.randar.prepare import CodePreparer, cells_of, metadata_of_data
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.networks.tokenizers.load import carried_tokenizer, digest_of
from genk8s_trainers.networks.tokenizers.patches import PatchTokenizer

log = logging.getLogger(__name__)

_BUILTIN_AT_ONCE = 256


class RandarTask(IndexedTask[RandarConfig]):
    preparer = staticmethod(CodePreparer)
    import_settings = staticmethod(original_settings)

    def __init__(self, config: RandarConfig, derived: Mapping[str, Tensor]) -> None:
        super().__init__(config, derived)
        self._metadata = DataMetadata.of(derived["about"])
        self._sizes = self._metadata.coding.sized(config.model)
        self._labels = chosen_labels(config.sample.classes, self._metadata.coding.classes)

    @classmethod
    def derive(cls, config: RandarConfig) -> dict[str, Tensor]:
        if name := _builtin(config):
            return _derive_builtin(config, name)
        metadata, codebook = metadata_of_data(open_data(config, cls.preparer(config)))
        check_kind(config.tokenizer, metadata.coding.tokenizer, str(config.data.path))
        return _with_tokenizer(config, metadata, codebook)

    @classmethod
    def made_up_data(cls, config: RandarConfig) -> MadeUpData | None:
        model = config.model
        if _builtin(config) or not (model.vocab_size and model.block_size and model.num_classes):
            return None
        coding = Coding(model.vocab_size, model.block_size, [str(label) for label in range(model.num_classes)])
        sample = {"codes": torch.zeros(model.block_size, dtype=torch.int64), "labels": 0}
        return MadeUpData(sample, DataMetadata(coding).as_derived(None))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer is loaded lazily, because in training usually only the process that draws previews needs it."""
        return find_tokenizer(self.config.tokenizer, self._metadata, carried_tokenizer(self.derived)).tokenizer

    @functools.cached_property
    def _data(self) -> PreparedData:
        data = open_data(self.config, self.preparer(self.config))
        coding = metadata_of_data(data)[0].coding
        coding.sized(self._sizes)
        self._metadata.check_same_codes(coding, str(self.config.data.path))
        self._metadata.coding.check_same_labels(coding, str(self.config.data.path))
        return data

    def load_data(self) -> Dataset:
        if self.config.eval.every_steps and self.config.eval.count:
            # Scoring needs the tokenizer. Load it now, so that a missing one fails at the start and not hours later.
            _ = self.tokenizer
        if name := _builtin(self.config):
            images = builtin_images(name)
            parts = torch.from_numpy(images.pixels).split(_BUILTIN_AT_ONCE)
            codes = torch.cat([self.tokenizer.encode(part).flatten(1) for part in parts])
            coding = Coding(
                self.tokenizer.vocab_size, codes.shape[1], images.class_names, digest=digest_of(self.tokenizer)
            )
            coding.sized(self._sizes)
            self._metadata.coding.check_same_labels(coding, f"the built-in {name}")
            return InMemory(codes=codes, labels=torch.from_numpy(images.labels))
        return StoredCodes(self._data.train)

    def load_held_out(self) -> Dataset | None:
        return None if _builtin(self.config) else StoredCodes(self._data.held_out) or None

    def load_real_pictures(self) -> Dataset:
        if name := _builtin(self.config):
            return InMemory(pixels=torch.from_numpy(builtin_images(name).pixels))
        if "pixels" in self._data.held_out.fields:
            return self._data.held_out
        log.warning("The data hold no held-out images, so samples are compared with their decoded codes instead.")
        return Decoded(
            StoredCodes(self._data.held_out or self._data.train), self.tokenizer, isqrt(self._metadata.coding.cells)
        )

    def build_model(self) -> nn.Module:
        return Transformer(self._sizes)

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        return self._sampler(model).samples(indices)

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        return self._sampler(model).previews(batch)

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        """A `guidance` replaces the scale at the last code, as in the original's search."""
        sampler = self._sampler(model)
        if guidance is not None:
            scales = [*sampler.settings.cfg_scales[:-1], guidance]
            sampler.settings = dataclasses.replace(sampler.settings, cfg_scales=scales)
        return sampler.draw(torch.tensor(self._labels)[indices % len(self._labels)])

    def _sampler(self, model: nn.Module) -> ImageSampler:
        assert isinstance(model, Transformer)
        config = self.config
        classes, value_range = self._metadata.coding.classes, ValueRange(config.data.value_range)
        return ImageSampler(model, self.tokenizer, config.sample, classes, config.train.precision, value_range)

    @classmethod
    def derive_imported(cls, config: RandarConfig, weights: Weights) -> dict[str, Tensor]:
        if "about" in weights.derived:
            return dict(weights.derived)
        model = config.model
        if not (model.vocab_size and model.block_size and model.num_classes):
            raise UserError("Imported weights need model.vocab_size, model.block_size and model.num_classes. Add them.")
        classes = [str(label) for label in range(model.num_classes)]
        return _with_tokenizer(
            config, DataMetadata(Coding(model.vocab_size, model.block_size, classes, config.tokenizer.name))
        )

    def import_weights(self, weights: Weights) -> Mapping[str, Tensor]:
        """RandAR and LlamaGen sample from the trained weights, even if a checkpoint also has averaged ones."""
        return weights.network(averaged=False)

    def export(self, weights: Weights) -> Weights:
        sizes = {f"model.{key}": getattr(self._sizes, key) for key in ("vocab_size", "block_size", "num_classes")}
        order = {"model.position_order": self._sizes.position_order, "tokenizer.name": self.config.tokenizer.name}
        return Weights(weights.content, {**weights.settings, **sizes, **order})


def _builtin(config: RandarConfig) -> str | None:
    return config.data.builtin if config.data.path is None else None


def _derive_builtin(config: RandarConfig, name: str) -> dict[str, Tensor]:
    images, settings = builtin_images(name), config.tokenizer
    if settings.path or settings.name:
        tokenizer, origin, _ = configured_tokenizer(settings)
    else:
        cells_of(images.pixels.shape[1], settings.patch)
        tokenizer, origin = PatchTokenizer.fit(torch.from_numpy(images.pixels), settings.codes, settings.patch), None
    cells = cells_of(images.pixels.shape[1], tokenizer.stride)
    coding = Coding(tokenizer.vocab_size, cells, images.class_names, tokenizer.name, digest_of(tokenizer))
    return DataMetadata(coding, origin, settings.path).as_derived(tokenizer)


def _with_tokenizer(
    config: RandarConfig, metadata: DataMetadata, codebook: Tokenizer | None = None
) -> dict[str, Tensor]:
    """Return the derived state. Training needs no tokenizer, so a missing one is an error only if the user named it."""
    try:
        tokenizer, origin, _ = find_tokenizer(config.tokenizer, metadata, codebook)
    except UserError as error:
        if config.tokenizer.path:
            raise
        log.warning("%s Training works without; previews and samples do not.", error)
        return metadata.as_derived(None)
    return DataMetadata(metadata.coding, origin, config.tokenizer.path).as_derived(tokenizer)
