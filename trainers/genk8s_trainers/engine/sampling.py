"""Using a model instead of training it: previews and samples."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from genk8s_trainers.engine.loader import on_device
from genk8s_trainers.engine.seeding import seed_all, seed_of
from genk8s_trainers.engine.task import Dataset, File, Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import Store

_LEDGER = ".genk8s-samples.json"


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


def write_samples(task: Task[Any], model: nn.Module, count: int, out: Store) -> list[str]:
    """Draw `count` samples, and return the keys written. Only earlier samples are ever replaced."""
    earlier = set((out.read_json(_LEDGER) or {}).get("files", ()))
    taken, listed, keys = set(out.children()), set[str](), []
    seed_all(task.config.sample.seed, "sample", 0)
    try:
        with evaluating(model):
            for name, content in task.sample(model, count):
                top, slash, _ = name.partition("/")
                if slash and top in taken and top not in listed:
                    taken.update(out.sizes(top + slash))
                    listed.add(top)
                if name in taken and name not in earlier:
                    raise UserError(f"{out.url}/{name} exists, and is not an earlier sample. Choose another --out.")
                out.write(name, content)
                keys.append(name)
    finally:
        if keys:
            out.write_json(_LEDGER, {"format_version": 1, "files": sorted({*earlier, *keys})})
    return keys
