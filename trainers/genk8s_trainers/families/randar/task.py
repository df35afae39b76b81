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

from genk8s_trainers.data import PreparedData, Record, open_data
from genk8s_trainers.data.images import ValueRange
from genk8s_trainers.data.images.builtin import builtin_images
from genk8s_trainers.data.preparer import CAPTION
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.task import Batch, File, IndexedTask, MadeUpData
from genk8s_trainers.errors import UserError
from genk8s_trainers.families import RecordList
from genk8s_trainers.families.randar.conditions import Classes, Prompts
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
from genk8s_trainers.families.randar.outputs import ImageSampler
from genk8s_trainers.families.randar.prepare import CodePreparer, cells_of, metadata_of_data
from genk8s_trainers.families.randar.text import KEPT_CAPTIONS, CaptionTokenizer, KeptCaptions, lines_of, no_captions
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
        self._text = CaptionTokenizer(config.text, config.train.compile) if config.text.encoder else None
        self._turns = (
            Prompts(config.sample.prompts or KeptCaptions.of(derived).captions, self._text)
            if self._text
            else Classes(config.sample.classes, self._metadata.coding.classes)
        )

    @classmethod
    def derive(cls, config: RandarConfig) -> dict[str, Tensor]:
        if name := _builtin(config):
            return _derive_builtin(config, name)
        metadata, codebook = metadata_of_data(data := open_data(config, cls.preparer(config)))
        check_kind(config.tokenizer, metadata.coding.tokenizer, str(config.data.path))
        if config.data.crop == "ten-crop" and (views := len(data.train.read([0])[0]["codes"])) % 10:
            raise UserError(
                f"data.crop is ten-crop, but {config.data.path} holds {views} views of an image. "
                "Prepare the images with this preset, or set data.crop=adm."
            )
        return _with_tokenizer(config, metadata, codebook) | _captions_of(config, data)

    @classmethod
    def made_up_data(cls, config: RandarConfig) -> MadeUpData | None:
        model = config.model
        if _builtin(config) or not (model.vocab_size and model.block_size and model.num_classes):
            return None
        coding = Coding(model.vocab_size, model.block_size, [str(label) for label in range(model.num_classes)])
        labels = torch.zeros(config.text.max_tokens, dtype=torch.int64) if config.text.encoder else 0
        sample = {"codes": torch.zeros(model.block_size, dtype=torch.int64), "labels": labels}
        return MadeUpData(sample, DataMetadata(coding).as_derived(None))

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer is loaded lazily, because in training usually only the process that draws previews needs it."""
        return find_tokenizer(self.config.tokenizer, self._metadata, carried_tokenizer(self.derived)).tokenizer

    @functools.cached_property
    def _data(self) -> PreparedData:
        data = open_data(self.config, self.preparer(self.config))
        coding = metadata_of_data(data)[0].coding
        self._check_fit(coding, str(self.config.data.path), CAPTION in data.train.fields)
        self._metadata.check_same_codes(coding, str(self.config.data.path))
        return data

    def _check_fit(self, coding: Coding, location: str, has_captions: bool) -> None:
        if self._text and not has_captions:
            raise no_captions(location)
        if self._text:
            coding = dataclasses.replace(coding, classes=self._metadata.coding.classes)
        coding.sized(self._sizes)
        self._metadata.coding.check_same_labels(coding, location)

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
            self._check_fit(coding, f"the built-in {name}", bool(images.captions))
            if self._text is None:
                return InMemory(codes=codes, labels=torch.from_numpy(images.labels))
            pairs = zip(codes[:, None].numpy(), images.captions, strict=True)
            records: list[Record] = [{"codes": views, CAPTION: caption} for views, caption in pairs]
            return StoredCodes(RecordList(records, f"{name} {len(records)}"), self._text)
        return StoredCodes(self._data.train, self._text)

    def load_held_out(self) -> Dataset | None:
        return None if _builtin(self.config) else StoredCodes(self._data.held_out, self._text) or None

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
        return Transformer(self._sizes, self.config.text if self._text else None)

    def usual_count(self) -> int:
        return max(super().usual_count(), len(self.config.sample.prompts))

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        if count < (prompts := len(self.config.sample.prompts)):
            log.warning("Drawing only the first %d of %d prompts. For more, raise --count.", count, prompts)
        return super().sample(model, count)

    def sample_part(self, model: nn.Module, indices: range) -> Iterator[File]:
        if isinstance(self._turns, Prompts) and self.config.sample.prompts and indices.start == 0:
            self._turns.warn_of_losses()
        return self._sampler(model).samples(indices)

    def preview(self, model: nn.Module, batch: Batch) -> Iterator[File]:
        return self._sampler(model).previews(batch)

    def draw_pictures(self, model: nn.Module, indices: NDArray[np.int64], guidance: float | None) -> Tensor:
        """A `guidance` replaces the scale at the last code, as in the original's search."""
        sampler = self._sampler(model)
        if guidance is not None:
            scales = [*sampler.settings.cfg_scales[:-1], guidance]
            sampler.settings = dataclasses.replace(sampler.settings, cfg_scales=scales)
        if self._text is None or self.config.sample.prompts:
            return sampler.draw(self._turns.labels(indices.tolist()))
        return sampler.draw(self._text(self._real_captions(indices)))

    def _real_captions(self, indices: NDArray[np.int64]) -> list[str]:
        """Scored samples get the captions of the real images, from all over the set because it may be sorted."""
        if name := _builtin(self.config):
            captions = builtin_images(name).captions
            return [lines_of(captions[index])[0] for index in indices * len(captions) // self.drawn_count()]
        real = StoredCodes(self._data.held_out or self._data.train)
        return real.captions(indices * len(real) // self.drawn_count())

    def _sampler(self, model: nn.Module) -> ImageSampler:
        assert isinstance(model, Transformer)
        config = self.config
        value_range = ValueRange(config.data.value_range)
        return ImageSampler(model, self.tokenizer, config.sample, self._turns, config.train.precision, value_range)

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
        text = {f"text.{key}": value for key, value in vars(self.config.text).items()}
        return Weights(weights.content, {**weights.settings, **sizes, **order, **text})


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
    derived = DataMetadata(coding, origin, settings.path).as_derived(tokenizer)
    if not (config.text.encoder and images.captions):
        return derived
    return derived | _kept([lines_of(images.captions[index])[0] for index in _some_of(len(images.captions))])


def _captions_of(config: RandarConfig, data: PreparedData) -> dict[str, Tensor]:
    if CAPTION not in data.train.fields:
        return {}
    if not config.text.encoder:
        log.info("The images have captions. To draw from those and not from classes, begin a run with text.encoder.")
        return {}
    shown = StoredCodes(data.held_out or data.train)
    CaptionTokenizer(config.text).check(StoredCodes(data.train).captions(_some_of(len(data.train))))
    return _kept(shown.captions(_some_of(len(shown))))


def _some_of(count: int) -> NDArray[np.int64]:
    return np.random.default_rng(0).choice(count, min(count, 4 * KEPT_CAPTIONS), replace=False)


def _kept(captions: list[str]) -> dict[str, Tensor]:
    return KeptCaptions(list(dict.fromkeys(filter(None, captions)))[:KEPT_CAPTIONS]).as_derived()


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
