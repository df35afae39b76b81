"""Building a task's model, the same way each time."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from genk8s_trainers.engine.ema import AveragedParts
from genk8s_trainers.engine.frozen import Frozen, check_frozen, classify, drifted
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import restore_config
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.utils.formatting import some_of

log = logging.getLogger(__name__)


def build_model(task: Task[Any], device: torch.device, seed: int) -> nn.Module:
    seed_all(seed, "model")
    task._averaged_parts = None
    try:
        model = task.build_model()
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in ("allocate memory", "overflow")):
            raise
        raise UserError("The model does not fit this machine's memory. Check the settings of its size.") from None
    if not isinstance(model, nn.Module):
        raise UserError(f"build_model returned {type(model).__name__}. Return a torch.nn.Module.")
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise UserError(f"{some_of(lazy)} have no shape yet. Run one sample through the model in build_model.")
    for module in model.modules():
        # Gradients are summed, clipped and guarded as dense tensors.
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    task._averaged_parts = AveragedParts({})
    model = model.to(device)
    # FSDP takes only contiguous parameters.
    if task.config.train.channels_last and not task.config.train.shard:
        # A convolution's output takes its weight's layout, so the images follow.
        nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    return model


def rebuild_model(task: Task[Any], device: torch.device, saved: Manifest, source: str) -> nn.Module:
    """Build the model of a checkpoint, and check that what the checkpoint does not hold has come out the same."""
    model = build_model(task, device, saved.build_seed)
    check_frozen(model, saved.frozen, source)
    if drifted(model, saved.frozen):
        # A table may follow a setting that the user has changed. A build with the stored settings tells that apart.
        as_trained = type(task)(restore_config(type(task.config), saved.config), task.derived)
        if names := drifted(build_model(as_trained, torch.device("cpu"), saved.build_seed), saved.frozen):
            fault = f"build_model gives other values in {some_of(names)} than {source} was trained with."
            if not task.config.data.allow_change:
                raise UserError(
                    f"{fault}\nPut back the files that it reads, or accept that with data.allow_change=true."
                )
            log.warning("%s", fault)
    return model


def classify_frozen(task: Task[Any], model: nn.Module, seed: int, known: Mapping[str, str] | None = None) -> Frozen:
    """Which of the frozen tensors must be stored, of a model that was built with `seed`."""
    return classify(model, lambda: build_with_another_seed(task, seed), known)


def build_with_another_seed(task: Task[Any], seed: int) -> nn.Module:
    # The task may hold on to what it has built, or seed a generator of its own from the config.
    config = copy.deepcopy(task.config)
    config.train.seed += 1
    return build_model(type(task)(config, task.derived), torch.device("cpu"), seed + 1)
