"""Drawing previews from a model that is being trained."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from genk8s_trainers.engine.loader import on_device
from genk8s_trainers.engine.seeding import seed_all, seed_of
from genk8s_trainers.engine.task import Dataset, File, Task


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


def draw_previews(task: Task[Any], model: nn.Module, dataset: Dataset, device: torch.device) -> list[File]:
    """Always from the same samples and the same noise, so that only the model changes between previews."""
    config = task.config
    rng = np.random.default_rng(seed_of(config.sample.seed, "preview"))
    indices = rng.choice(len(dataset), config.preview.count, replace=config.preview.count > len(dataset))
    batch = on_device(dataset.batch(indices, rng), device)
    seed_all(config.sample.seed, "preview")
    with evaluating(model):
        return list(task.preview(model, batch))
