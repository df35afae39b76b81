"""What a set of codes means, and finding the tokenizer that can decode it."""

import dataclasses
from pathlib import Path
from typing import NamedTuple, Self

from torch import Tensor

from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.randar.config import PUBLISHED_FILES, ModelConfig, TokenizerConfig
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.networks.tokenizers.base import Tokenizer
from genk8s_trainers.networks.tokenizers.load import as_derived, digest_of, frozen_tokenizer
from genk8s_trainers.utils.json_tensors import from_json_tensor, to_json_tensor

CARRIED_BYTES = 64 * 2**20
"""A tokenizer up to this size is stored in each checkpoint. For a larger one, only its location is stored."""

_FORMAT = 1
_ASK = "Add tokenizer.path=PATH, with a `vq` run or a file of weights."


@dataclasses.dataclass(frozen=True)
class Coding:
    vocab_size: int
    cells: int
    classes: list[str]
    tokenizer: str | None = None
    """The kind that made the codes, if that is known."""
    digest: str | None = None
    """The hash of the exact tokenizer weights. Codes that the original extracted have none."""

    @property
    def is_numbered(self) -> bool:
        """Whether the classes have only numbers, as with imported weights and codes that the original extracted."""
        return self.digest is None and self.classes == [str(label) for label in range(len(self.classes))]

    def check_same_labels(self, data: "Coding", location: str) -> None:
        """A label is a place in the list of classes, so the data's list must be the start of the run's."""
        if self.is_numbered or data.is_numbered:
            return
        for label, name in enumerate(data.classes):
            if (own := self.classes[label : label + 1]) != [name]:
                raise UserError(
                    f"Class {label} is {name!r} in {location}, but {repr(own[0]) if own else 'absent'} in the run. "
                    "Give data with the run's class folders, or start a new run."
                )

    def sized(self, model: ModelConfig) -> ModelConfig:
        """Fill in the model's sizes that are null from the data. Only the number of classes may exceed the data's."""
        sizes = {"vocab_size": self.vocab_size, "block_size": self.cells, "num_classes": len(self.classes)}
        for key, size in sizes.items():
            given = getattr(model, key) or size
            if given < size or (given > size and key != "num_classes"):
                raise UserError(
                    f"model.{key} is {given}, but the codes need {size}. "
                    f"Set model.{key}=null for a new run, or use codes that were prepared for this model."
                )
            sizes[key] = given
        return dataclasses.replace(model, **sizes)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class TokenizerOrigin:
    """Where a tokenizer's weights were found."""

    location: str
    step: WantedStep
    l2_norm: bool
    digest: str | None = None


class Found(NamedTuple):
    tokenizer: Tokenizer
    origin: TokenizerOrigin | None = None
    image_size: int | None = None
    """The image size that the tokenizer was trained on, if its weights record it."""


@dataclasses.dataclass(frozen=True)
class DataMetadata:
    """What a run knows of its codes. Every checkpoint carries it."""

    coding: Coding
    origin: TokenizerOrigin | None = None
    given_path: str | None = None
    """`tokenizer.path` as it was when the run began, to tell a later override from it."""

    def as_derived(self, tokenizer: Tokenizer | None) -> dict[str, Tensor]:
        tensors = as_derived(tokenizer) if tokenizer else {}
        is_carried = self.origin is None or sum(tensor.nbytes for tensor in tensors.values()) <= CARRIED_BYTES
        return {"about": to_json_tensor(self, _FORMAT, "format_version"), **(tensors if is_carried else {})}

    @classmethod
    def of(cls, stored: Tensor) -> Self:
        fields = from_json_tensor(stored, _FORMAT, "format_version")
        return cls(
            Coding(**fields["coding"]), fields["origin"] and TokenizerOrigin(**fields["origin"]), fields["given_path"]
        )

    def check_same_codes(self, data: Coding, location: str) -> None:
        own = self.coding.digest or (self.origin.digest if self.origin else None)
        if _differ(own, data.digest) or _differ(self.coding.tokenizer, data.tokenizer):
            raise UserError(
                f"The codes of {location} were made by another tokenizer than the run's. "
                "Prepare the images again, with tokenizer.path set to the run's tokenizer or to the run."
            )


def configured_tokenizer(settings: TokenizerConfig) -> Found:
    """Load the tokenizer at `tokenizer.path`, or else the published one that `tokenizer.name` names."""
    if (origin := _configured(settings, settings.name)) is None:
        raise UserError(f"Preparing images for this preset needs the {settings.name} tokenizer. {_ASK}")
    return _load(origin, settings.name)


def find_tokenizer(settings: TokenizerConfig, metadata: DataMetadata, carried: Tokenizer | None) -> Found:
    """Find the tokenizer for these codes.

    A changed `tokenizer.path` comes first, then the tokenizer that is stored with the codes, and then the location that
    they record.
    """
    name = settings.name or metadata.coding.tokenizer
    origins = [metadata.origin, _configured(settings, name)]
    if settings.path and settings.path != metadata.given_path:
        origins = origins[1:]
    elif carried:
        return Found(carried)
    faults = []
    for origin in filter(None, origins):
        try:
            return _fitting(_load(origin, name), metadata.coding)
        except UserError as error:
            if len(origins) == 1:
                raise
            faults.append(f" {str(error).splitlines()[0]}")
    raise UserError(f"There is no tokenizer to turn the codes into images.{''.join(faults[:1])}\n{_ASK}")


def check_kind(settings: TokenizerConfig, kind: str | None, location: str) -> None:
    if _differ(settings.name, kind):
        raise UserError(
            f"{location} holds {kind} codes, but tokenizer.name is {settings.name}. Use a preset for that tokenizer."
        )


def _configured(settings: TokenizerConfig, name: str | None) -> TokenizerOrigin | None:
    if settings.path:
        return TokenizerOrigin(settings.path, settings.step, settings.codebook_l2_norm)
    if settings.folder and name in PUBLISHED_FILES:
        return TokenizerOrigin(f"{settings.folder.rstrip('/')}/{PUBLISHED_FILES[name]}", None, l2_norm=True)
    return None


def _load(origin: TokenizerOrigin, name: str | None) -> Found:
    weights = read_weights(origin.location, origin.step, keep=True)
    tokenizer = frozen_tokenizer(weights, origin.l2_norm)
    if _differ(name, tokenizer.name):
        raise UserError(f"{origin.location} is a {tokenizer.name} tokenizer, not {name}. Correct tokenizer.path.")
    if _differ(origin.digest, digest := digest_of(tokenizer)):
        raise UserError(f"{origin.location} has changed since it was used.")
    place = origin.location if "://" in origin.location else str(Path(origin.location).expanduser().absolute())
    return Found(
        tokenizer, TokenizerOrigin(place, weights.step, origin.l2_norm, digest), weights.settings.get("data.image_size")
    )


def _fitting(found: Found, coding: Coding) -> Found:
    assert found.origin
    if found.tokenizer.vocab_size != coding.vocab_size:
        raise UserError(
            f"{found.origin.location} has {found.tokenizer.vocab_size} codes, but the vocabulary has "
            f"{coding.vocab_size}. Correct tokenizer.path."
        )
    if _differ(coding.digest, found.origin.digest) or _differ(coding.tokenizer, found.tokenizer.name):
        raise UserError(f"{found.origin.location} did not make these codes. Correct tokenizer.path or tokenizer.step.")
    return found


def _differ(first: str | None, second: str | None) -> bool:
    return bool(first and second and first != second)
