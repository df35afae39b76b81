"""Going on with another trainer's run: its optimiser state and its step, as those of one of our checkpoints."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import OptimConfig
from genk8s_trainers.engine.optimizers import ConfiguredOptimizer
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.task_optimizers import parameters_by_phase
from genk8s_trainers.engine.warm_start import copy_weights, imported_tensors
from genk8s_trainers.interop.optimizer_states import SavedOptimizer, saved_optimizers, saved_step
from genk8s_trainers.interop.weights import Weights


class Progress(NamedTuple):
    step: int
    groups: dict[str, dict[str, Tensor]]
    """The checkpoint's `optimizer`, and its `ema` if the file has averaged weights."""


def take_progress(weights: Weights, task: Task[Any], model: nn.Module) -> Progress | None:
    """Take the optimiser's state, if there is one that fits. `weights.notes` then say what was done.

    The model has the weights that an import takes, which may be averages. It gets the trained ones in their place.
    """
    if not (saved := saved_optimizers(weights)):
        return None
    if copy.copy(task).build_optimizer(model) is not None:
        weights.notes.append("Left out the optimiser's state and the step, as this family builds its own optimiser.")
        return None
    trained = copy.copy(task)
    trained.config = dataclasses.replace(task.config, sample=dataclasses.replace(task.config.sample, ema=False))
    raw = imported_tensors(dataclasses.replace(weights, notes=[]), trained, model)
    state, notes, step = dict[str, Tensor](), list[str](), saved_step(weights)
    for phase, parameters in parameters_by_phase(task, model).items():
        tensors = ConfiguredOptimizer(parameters, task.decays, task.config.optim).tensors()
        only_trains = all(map(task.only_trains, parameters))
        taken = next((each for each in saved if _fill(tensors, each, parameters, raw, only_trains)), None)
        if taken is None and not only_trains:
            weights.notes.append(
                f"Left out the optimiser's state and the step, as that state is not one of optim.name="
                f"{task.config.optim.name} for this model's parameters."
            )
            return None
        if taken is None:
            notes.append(f"The optimiser of the phase {phase} begins anew.")
        elif not only_trains:
            notes += _caveats(taken, task.config.optim)
        state, step = state | tensors, step or (taken.updates if taken else 0)
    if not step:
        weights.notes.append("Left out the optimiser's state, as the file does not tell its step.")
        return None
    trainable = {name: parameter.detach() for name, parameter in model.named_parameters() if parameter.requires_grad}
    averages = {name: tensor.clone() for name, tensor in trainable.items()}
    copy_weights(raw, model, dataclasses.replace(weights, notes=[]), task)
    weights.notes += [f"Took the optimiser's state and step {step:,}. To fine-tune from step 0, add --weights-only."]
    weights.notes += notes
    if all(tensor.equal(averages[name]) for name, tensor in trainable.items()):
        return Progress(step, {"optimizer": state})
    kept = "" if task.config.ema.decay else " Without ema.decay, it drops the averages."
    weights.notes.append(f"Samples come from the averaged weights, and training goes on from the trained ones.{kept}")
    return Progress(step, {"optimizer": state, "ema": averages})


def _caveats(saved: SavedOptimizer, optim: OptimConfig) -> Iterator[str]:
    if not saved.names:
        yield "That state has no names, so it is taken to be in the order of the model's parameters."
    if others := [f"optim.{key}={value}" for key, value in saved.settings().items() if value != getattr(optim, key)]:
        yield f"The file's optimiser had other settings than this run. To keep them, import with: {' '.join(others)}"
    rate = saved.options[0].get("initial_lr", saved.options[0].get("lr"))
    if isinstance(rate, float) and not math.isclose(rate, optim.lr):
        yield f"The file's rate is {rate:g}. This run follows its own schedule, from optim.lr={optim.lr:g}."


def _fill(
    tensors: Mapping[str, Tensor],
    saved: SavedOptimizer,
    parameters: Mapping[str, nn.Parameter],
    in_file: Mapping[str, Tensor],
    only_trains: bool,
) -> bool:
    """Copy the saved state into `tensors` if all of it fits, and say whether it did."""
    is_in_order = saved.is_with_weights and in_file.keys() >= parameters.keys()
    order = [name for name in (in_file if is_in_order else parameters) if name in parameters]
    # A part that only serves training may lack the original's last tensors, as vq's discriminator lacks a bias.
    named = saved.by_name({name: parameters[name].shape for name in order}, may_have_more=only_trains)
    if named is None:
        return False
    values = {}
    for full_name, tensor in tensors.items():
        name, _, key = full_name.rpartition(".")
        if not named[name]:
            continue
        if not isinstance(value := named[name].get(key), Tensor | int | float):
            return False
        values[full_name] = value = torch.as_tensor(value)
        if value.shape != tensor.shape or not value.isfinite().all():
            return False
    for full_name, value in values.items():
        tensors[full_name].copy_(value)
    return bool(values)
