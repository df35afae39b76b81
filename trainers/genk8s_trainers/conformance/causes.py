"""Finding out why two runs that should be equal are not.

The process that has trained a run records what its data and its model give for one fixed input. A new process that
restores the run must get the same. The first part that does not is the cause.
"""

import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from genk8s_trainers.engine.batches import map_leaves
from genk8s_trainers.engine.frozen import digest_of
from genk8s_trainers.engine.gradients import forward
from genk8s_trainers.engine.loader import Loader
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.utils.formatting import some_of

_CPU = torch.device("cpu")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_USE_GLOBAL = "Draw from the global generators of torch, NumPy or `random`, which the engine seeds"


def behaviour_of(training: Training) -> dict[str, Any]:
    """What the data and the model give now, as JSON. It runs the model, so the run must not train on afterwards."""
    config, model, step = training.config, training.model, training.state.step
    attributes = dict(_attributes_of(model))
    parts = micro_batches_of(config.train, 0, 1)
    batches = next(Loader(training.dataset, config, _CPU).load(range(step, step + 1), parts))
    data = _digest(batches)
    training.begin_step(step)
    seed_all("behaviour")
    losses = [forward(model, batches[0], config.train.precision, _CPU, phase) for phase in training.updaters.phases]
    return {"data": data, "model": _digest(losses), "attributes": attributes}


def cause_of_difference(trained: dict[str, Any], restored: dict[str, Any]) -> str | None:
    if trained["data"] != restored["data"]:
        return (
            "The data set gives other samples in a new process: it has a generator of its own, keeps state between "
            f"samples, or lists its files in an order that varies. {_USE_GLOBAL} for each sample, and sort the files."
        )
    if trained["model"] != restored["model"]:
        names = [name for name, value in trained["attributes"].items() if restored["attributes"].get(name) != value]
        return (
            f"The model keeps state that no checkpoint holds{', in ' * bool(names)}{some_of(names) if names else ''}. "
            f"Keep state in persistent buffers, and take the step from begin_step. {_USE_GLOBAL}."
        )
    return None


def _attributes_of(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The values that may be state outside the state dict."""
    saved = model.state_dict().keys()
    for prefix, module in model.named_modules():
        for name, value in (vars(module) | dict(module.named_buffers(recurse=False))).items():
            is_plain = isinstance(value, (int, float, list, Tensor, np.ndarray, *_GENERATORS)) and name != "training"
            if is_plain and (path := f"{prefix}.{name}".lstrip(".")) not in saved:
                yield path, _digest(value)


def _digest(value: Any) -> str:
    parts = []

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            parts.append(digest_of(leaf.get_state()))
        elif isinstance(leaf, _GENERATORS):
            parts.append(
                repr(leaf.bit_generator.state if isinstance(leaf, np.random.Generator) else leaf.__getstate__())
            )
        elif isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            parts.append(digest_of(leaf))
        elif isinstance(leaf, str | int | float | np.ndarray):
            parts.append(repr(leaf.tolist() if isinstance(leaf, np.ndarray) else leaf))
        return leaf

    map_leaves(describe, value)
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())
