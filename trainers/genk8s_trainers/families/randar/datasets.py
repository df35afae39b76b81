"""Codes and images as the engine reads them."""

import dataclasses

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from genk8s_trainers.data.preparer import CAPTION
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.families import RecordDataset
from genk8s_trainers.families.randar.text import CaptionTokenizer, lines_of
from genk8s_trainers.networks.tokenizers.base import Tokenizer


class InMemory:
    def __init__(self, **fields: Tensor) -> None:
        self._fields = fields

    def __len__(self) -> int:
        return len(next(iter(self._fields.values())))

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return {name: values[indices] for name, values in self._fields.items()}


@dataclasses.dataclass
class StoredCodes(RecordDataset):
    """Each time an image is read, one of its stored views (crops or mirror images) is chosen at random."""

    text: CaptionTokenizer | None = None
    """If given, one of the image's captions is chosen too, and `labels` holds its tokens."""

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        records = self.records.read(indices)
        views = rng.integers([len(record["codes"]) for record in records])
        codes = np.array([record["codes"][view] for record, view in zip(records, views, strict=True)], np.int64)
        if self.text is None:
            return {"codes": torch.from_numpy(codes), "labels": torch.tensor([int(each["label"]) for each in records])}
        captions = [(lines := lines_of(record[CAPTION]))[rng.integers(len(lines))] for record in records]
        return {"codes": torch.from_numpy(codes), "labels": self.text(captions)}

    def captions(self, indices: NDArray[np.int64]) -> list[str]:
        """The first caption of each."""
        return [lines_of(record[CAPTION])[0] for record in self.records.read(indices)]


@dataclasses.dataclass
class Decoded:
    """Decoded codes, which replace the real images in scoring when the data hold no images."""

    codes: StoredCodes
    tokenizer: Tokenizer
    side: int

    def __len__(self) -> int:
        return len(self.codes)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        grids = self.codes.batch(indices, rng)["codes"].view(-1, self.side, self.side)
        return {"pixels": self.tokenizer.decode(grids.to(self.tokenizer.device))}
