"""RandAR as the engine sees it."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.builtin_pictures import builtin_pictures
from genk8s_trainers.engine.task import Batch, Dataset, File, Task
from genk8s_trainers.families.randar.config import RandarConfig
from genk8s_trainers.families.randar.generation import generate
from genk8s_trainers.families.randar.model import Transformer
from genk8s_trainers.networks.patches import PatchTokenizer
from genk8s_trainers.pictures import grid, png


@dataclasses.dataclass
class Codes:
    codes: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.codes)

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        return {"codes": self.codes[indices], "labels": self.labels[indices]}


class RandarTask(Task[RandarConfig]):
    @classmethod
    def derive(cls, config: RandarConfig) -> dict[str, Tensor]:
        pictures = builtin_pictures(config.data.builtin)
        tokenizer = PatchTokenizer.fit(
            torch.from_numpy(pictures.pixels), config.tokenizer.codes, config.tokenizer.patch
        )
        cells = (pictures.pixels.shape[1] // tokenizer.stride) ** 2
        return {"patches": tokenizer.patches, "sizes": torch.tensor([cells, len(pictures.class_names)])}

    @property
    def tokenizer(self) -> PatchTokenizer:
        tokenizer = PatchTokenizer(*self.derived["patches"].shape[:2])
        tokenizer.patches.copy_(self.derived["patches"])
        return tokenizer

    def load_data(self) -> Dataset:
        pictures = builtin_pictures(self.config.data.builtin)
        codes = self.tokenizer.encode(torch.from_numpy(pictures.pixels))
        return Codes(codes.flatten(1), torch.from_numpy(pictures.labels))

    def build_model(self) -> nn.Module:
        cells, classes = self.derived["sizes"].tolist()
        sizes = {"vocab_size": self.tokenizer.vocab_size, "block_size": cells, "num_classes": classes}
        return Transformer(dataclasses.replace(self.config.model, **sizes))

    def sample(self, model: nn.Module, count: int) -> Iterator[File]:
        assert isinstance(model, Transformer)
        labels = torch.arange(count, device=model.rotations.device) % model.config.num_classes
        pixels = self.tokenizer.decode(generate(model, self.config.sample, labels).cpu()).numpy()
        for index, picture in enumerate(pixels):
            yield f"{index:06}.png", png(picture)
        yield "grid.png", png(grid(pixels, [str(label) for label in labels.tolist()], model.config.num_classes))
