"""What samples are asked to show: classes or captions. Both reach the model as `labels`."""

import dataclasses
import logging
import unicodedata
from collections.abc import Sequence

import torch
from torch import Tensor

from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.randar.text import CaptionTokenizer
from genk8s_trainers.utils.formatting import quoted

log = logging.getLogger(__name__)


def chosen_labels(wanted: Sequence[str], classes: Sequence[str]) -> list[int]:
    """A class is named by its folder, or else by its number."""
    labels = {str(label): label for label in range(len(classes))} | {name: label for label, name in enumerate(classes)}
    names = [unicodedata.normalize("NFC", name) for name in wanted]
    for name in names:
        if name not in labels:
            raise unknown("class", name, classes, f"Give a class folder's name, or a number below {len(classes)}.")
    return [labels[name] for name in names] or list(range(len(classes)))


class Classes:
    """The chosen classes take turns, so a sample's number decides its class."""

    def __init__(self, wanted: Sequence[str], classes: Sequence[str]) -> None:
        self._classes, self._turns = classes, chosen_labels(wanted, classes)

    def __len__(self) -> int:
        return len(self._turns)

    def labels(self, numbers: Sequence[int]) -> Tensor:
        return torch.tensor([self._turns[number % len(self)] for number in numbers])

    def names(self, labels: Tensor) -> list[str]:
        return [self._classes[label] if label < len(self._classes) else str(label) for label in labels.tolist()]


@dataclasses.dataclass
class Prompts:
    """The prompts take turns likewise."""

    prompts: Sequence[str]
    tokenizer: CaptionTokenizer

    def __len__(self) -> int:
        return len(self.prompts)

    def warn_of_losses(self) -> None:
        for prompt in self.prompts:
            if self.tokenizer.is_cut(prompt):
                log.warning("The prompt %s is longer than text.max_tokens, so its end is left out.", quoted(prompt))
            if self.tokenizer.unknown_share([prompt]):
                log.warning("The text encoder cannot read some letters of the prompt %s.", quoted(prompt))

    def labels(self, numbers: Sequence[int]) -> Tensor:
        if not self.prompts:
            raise UserError("This run has no captions of its own. Say what to draw, with --prompt TEXT.")
        return self.tokenizer([self.prompts[number % len(self)] for number in numbers])

    def names(self, labels: Tensor) -> list[str]:
        return self.tokenizer.texts(labels)
