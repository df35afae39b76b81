"""From images, or from the original's files of codes, to records of `codes` ([view, cell]), `label` and `caption`."""

import base64
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import safetensors.torch
import torch

from genk8s_trainers.data import HELD_OUT, BrokenItem, Item, PreparedData, Preparer, Record, Source, SourceFile
from genk8s_trainers.data.images import SOURCE_SUFFIXES, decode_image, image_files, labelled_items
from genk8s_trainers.data.images.crops import center_crop, mirrored_pair, ten_crop
from genk8s_trainers.data.images.layout import ClassUse
from genk8s_trainers.data.preparer import check_settings
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.code_files import CodeFiles, packed, tokenizer_named_by
from genk8s_trainers.families.randar.config import PUBLISHED_VOCABULARIES, RandarConfig
from genk8s_trainers.families.randar.metadata import (
    Coding,
    DataMetadata,
    Found,
    TokenizerOrigin,
    check_kind,
    configured_tokenizer,
)
from genk8s_trainers.families.randar.text import no_captions
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.networks.tokenizers.load import as_derived, carried_tokenizer, digest_of
from genk8s_trainers.networks.tokenizers.patches import PatchTokenizer

_PIXELS_AT_ONCE = 32 * 256**2
_IMAGES_TO_FIT = 512
_PATCHES_A_SIDE = 8
_PUBLISHED_SIZE = 256


class CodePreparer(Preparer):
    """Held-out images also keep their `pixels`, which samples are scored against."""

    kind = "codes"

    def __init__(self, config: RandarConfig) -> None:
        self._config = config
        self._files: CodeFiles | None = None
        self._items: Sequence[Item] = ()
        self._classes: list[str] = []
        self._location = ""

    def items(self, source: Source) -> Sequence[Item]:
        files, self._location = source.files(SOURCE_SUFFIXES | {".npy"}, _codes_or_images), source.location
        if codes := [file for file in files if file.suffix == ".npy"]:
            if len(codes) < len(files):
                raise UserError(f"Some of {source} hold codes, and others images. Give sources of one kind.")
            check_kind(self._config.tokenizer, tokenizer_named_by(source.location), source.location)
            self._files = CodeFiles(codes, self._vocab_size, self._config.model.block_size)
            self._items, self._classes = self._files.items, self._files.classes
            source.classes = self._classes
        else:
            use: ClassUse = "kept" if self._config.text.encoder else "needed"
            self._items, self._classes = labelled_items(source, files, use)
        if self._config.text.encoder and self._items[0].caption is None:
            raise no_captions(source.location)
        # Refuse model sizes that would not fit these codes now, before any image is encoded.
        self._coding.sized(self._config.model)
        return self._items

    def recipe(self) -> Mapping[str, Any]:
        data, settings = self._config.data, self._config.tokenizer
        if self._files:
            return {"vocab_size": self._vocab_size, "cells": self._files.cells, "tokenizer": self._coding.tokenizer}
        crops = {"image_size": self._size, "crop": data.crop, "crop_range": data.crop_range}
        if self._given and self._given.origin:
            return crops | {"origin": dataclasses.asdict(self._given.origin)}
        return crops | {"patch": settings.patch, "codes": settings.codes}

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        check_settings(("image_size", "crop", "crop_range"), self._config.data, stored, location)

    def info(self) -> Mapping[str, Any]:
        if self._files:
            return {"coding": dataclasses.asdict(self._coding)}
        coding = dataclasses.replace(self._coding, digest=digest_of(self._tokenizer))
        if self._given:
            return {"coding": dataclasses.asdict(coding)}
        codebook = base64.b64encode(safetensors.torch.save(as_derived(self._tokenizer))).decode()
        return {"coding": dataclasses.asdict(coding), "codebook": codebook}

    def load(self, item: Item) -> Iterable[Record]:
        if self._files:
            return [self._files.load(item)]
        data, image = self._config.data, decode_image(item.files[0].read(), value_range=self.value_range)
        if data.crop == "adm":
            views = mirrored_pair(image, self._size)
            middle = views[0]
        else:
            views, middle = ten_crop(image, self._size, data.crop_range), center_crop(image, self._size)
        return [item.captioned({"views": views, "pixels": middle, "label": np.array(item.label, np.int64)})]

    def encode(self, records: Sequence[Record], split: str, device: torch.device) -> Sequence[Record]:
        if self._files:
            return records
        tokenizer, views = self._tokenizer.to(device), torch.from_numpy(np.stack([each["views"] for each in records]))
        parts = views.flatten(0, 1).split(max(1, _PIXELS_AT_ONCE // self._size**2))
        codes = torch.cat([tokenizer.encode(part.to(device)) for part in parts]).reshape(*views.shape[:2], -1)
        kept = records[0].keys() - ({"views"} if split == HELD_OUT else {"views", "pixels"})
        return [
            {"codes": own, **{name: record[name] for name in kept}}
            for own, record in zip(packed(codes.cpu().numpy(), tokenizer.vocab_size), records, strict=True)
        ]

    @functools.cached_property
    def _given(self) -> Found | None:
        settings = self._config.tokenizer
        return configured_tokenizer(settings) if settings.path or settings.name else None

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        if self._given:
            return self._given.tokenizer
        images, settings = [], self._config.tokenizer
        for item in self._items[:: math.ceil(len(self._items) / _IMAGES_TO_FIT)]:
            with contextlib.suppress(BrokenItem):
                image = decode_image(item.files[0].read(), value_range=self.value_range)
                images.append(center_crop(image, self._size))
        if not images:
            raise UserError(f"Too many images of {self._location} are broken to fit a codebook. Remove those.")
        return PatchTokenizer.fit(torch.from_numpy(np.stack(images)), settings.codes, settings.patch)

    @property
    def _size(self) -> int:
        if size := self._config.data.image_size or (self._given and self._given.image_size):
            return size
        if self._given is None:
            return _PATCHES_A_SIDE * self._config.tokenizer.patch
        tokenizer = self._given.tokenizer
        return _PATCHES_A_SIDE * tokenizer.stride if isinstance(tokenizer, PatchTokenizer) else _PUBLISHED_SIZE

    @property
    def _vocab_size(self) -> int:
        """The vocabulary size of codes that were extracted elsewhere, whose files do not record it."""
        config = self._config
        if config.model.vocab_size:
            return config.model.vocab_size
        if config.tokenizer.path and self._given:
            return self._given.tokenizer.vocab_size
        if name := config.tokenizer.name or tokenizer_named_by(self._location):
            return PUBLISHED_VOCABULARIES[name]
        raise UserError(
            f"Nothing tells what made the codes of {self._location}. Add tokenizer.path or model.vocab_size."
        )

    @property
    def _coding(self) -> Coding:
        if self._files:
            return Coding(self._vocab_size, self._files.cells, self._classes, tokenizer_named_by(self._location))
        settings = self._config.tokenizer
        tokenizer = self._given.tokenizer if self._given else PatchTokenizer(settings.codes, settings.patch)
        return Coding(
            tokenizer.vocab_size,
            cells_of(self._size, tokenizer.stride),
            self._classes,
            tokenizer.name,
        )


def _codes_or_images(files: list[SourceFile]) -> list[SourceFile]:
    """If there are both, take the more common kind. A Parquet file stands for many images."""
    codes, images = [file for file in files if file.suffix == ".npy"], image_files(files)
    return codes if len(codes) > len(images) and not any(file.suffix == ".parquet" for file in images) else images


def cells_of(image_size: int, stride: int) -> int:
    if image_size % stride:
        raise UserError(
            f"Images of {image_size} pixels cannot be cut into the tokenizer's cells of {stride}. "
            "Change data.image_size or tokenizer.patch."
        )
    return (image_size // stride) ** 2


def metadata_of_data(data: PreparedData) -> tuple[DataMetadata, Tokenizer | None]:
    """Return the metadata that `CodePreparer` stored, and its k-means tokenizer if it fitted one."""
    origin, codebook = data.recipe.get("origin"), data.info.get("codebook")
    tokenizer = carried_tokenizer(safetensors.torch.load(base64.b64decode(codebook))) if codebook else None
    return DataMetadata(Coding(**data.info["coding"]), origin and TokenizerOrigin(**origin)), tokenizer
