"""Using a model instead of training it: previews and samples."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import nn

from genk8s_trainers.engine.loader import on_device
from genk8s_trainers.engine.seeding import seed_all, seed_of
from genk8s_trainers.engine.task import Dataset, File, Task
from genk8s_trainers.ledger import Ledger
from genk8s_trainers.store import Store, is_remote, open_store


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


def open_ledger(task: Task[Any], out: Store) -> Ledger:
    """Where a new draw goes. It must not replace the samples that it starts from."""
    ledger = Ledger(out)
    if source := getattr(task.config.sample, "input", None):
        given, folder = (
            PurePosixPath(url) if is_remote(url) else Path(url).resolve() for url in (open_store(source).url, out.url)
        )
        if given.is_relative_to(folder):
            ledger.check_not_input("/".join(given.relative_to(folder).parts))
    return ledger


def write_samples(task: Task[Any], model: nn.Module, count: int, out: Store) -> list[str]:
    """Draw `count` samples in place of the earlier draw, and return the keys written."""
    ledger = open_ledger(task, out)
    seed_all(task.config.sample.seed, "sample", 0)
    with evaluating(model):
        keys = ledger.write(task.sample(model, count))
    if keys:
        ledger.finish(keys)
    return keys
