"""Drawing previews from a model that is being trained."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from genk8s_trainers.engine.batches import on_device
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.seeding import seed_all, seed_of
from genk8s_trainers.engine.task import File, Task


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module gets its own mode back, as a frozen part may always be in eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextlib.contextmanager
def with_copies(model: nn.Module, replacements: Mapping[str, Tensor]) -> Iterator[None]:
    """Let the model compute with copies of its trainable weights, or of their `replacements`.

    A hook that changes them in place then cannot harm training, and a save may go on meanwhile.
    """
    trained = {name: (weight, weight.data) for name, weight in model.named_parameters() if weight.requires_grad}
    try:
        for name, (parameter, memory) in trained.items():
            parameter.data = replacements.get(name, memory).clone()
        yield
    finally:
        for parameter, memory in trained.values():
            parameter.data = memory
            parameter.requires_grad_()


def draw_previews(task: Task[Any], model: nn.Module, dataset: Dataset, device: torch.device) -> list[File]:
    """Draw from the same samples and the same noise each time, so that only the model changes between previews."""
    config = task.config
    rng = np.random.default_rng(seed_of(config.sample.seed, "preview"))
    indices = rng.choice(len(dataset), config.preview.count, replace=config.preview.count > len(dataset))
    seed_all(config.sample.seed, "preview data")
    batch = on_device(dataset.batch(indices, rng), device)
    seed_all(config.sample.seed, "preview")
    with evaluating(model):
        return list(task.preview(model, batch))
