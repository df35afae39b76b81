"""The states of torch optimisers that another trainer saved with its weights, and the step that it had reached."""

import dataclasses
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from genk8s_trainers.inputs import exists, fetch
from genk8s_trainers.interop.state_dicts import unwrapped
from genk8s_trainers.interop.weights import Weights, read_weights

_BESIDE = ("optimizer.bin", "optimizer.pt")
"""Accelerate and Hugging Face's Trainer keep the state in such a file, in one folder with the model's."""
_STEP_KEYS = ("step", "steps", "global_step")
_DEEPEST = 3


@dataclasses.dataclass
class SavedOptimizer:
    groups: list[list[Mapping[str, Any]]]
    """For each parameter of each group, its state. That of a parameter which was never updated is empty."""
    is_with_weights: bool
    """If so, the file lists the weights in the order of the parameters."""
    options: list[Mapping[str, Any]]
    """Each group's rate and so on."""

    @property
    def names(self) -> list[str]:
        """Torch records them only if the optimiser was given `named_parameters()`."""
        return [str(name) for group in self.options for name in group.get("param_names", ())]

    def settings(self) -> dict[str, object]:
        """What its first group was set to, under our keys."""
        group = self.options[0]
        found = dict(zip(("beta1", "beta2"), group.get("betas", [group.get("momentum")]), strict=False))
        found |= {"eps": group.get("eps"), "weight_decay": max(each.get("weight_decay", 0) for each in self.options)}
        if found["weight_decay"] and "decoupled_weight_decay" in group and "amsgrad" in group:
            found["name"] = "adamw" if group["decoupled_weight_decay"] else "adam"
        return {key: value for key, value in found.items() if isinstance(value, int | float | str)}

    @property
    def updates(self) -> int:
        counts = (state.get("step") for group in self.groups for state in group)
        return max(filter(None, map(_count, counts)), default=0)

    def by_name(self, shapes: Mapping[str, torch.Size], may_have_more: bool) -> dict[str, Mapping[str, Any]] | None:
        """Name the states, which torch seldom does. `shapes` are those of the parameters, in their order.

        There is one group, or one for the matrices and one for the rest. With None, the states are of other parameters.
        """
        matrices = [name for name, shape in shapes.items() if len(shape) >= 2]
        others = [name for name, shape in shapes.items() if len(shape) < 2]
        states = [state for group in self.groups for state in group]
        if len(states) < len(shapes) or (len(states) > len(shapes) and not may_have_more):
            return None
        if len(self.names) == len(states):
            named = unwrapped(dict(zip(self.names, states, strict=True)))
            if named.keys() >= shapes.keys():
                return named
        sizes = [len(group) for group in self.groups if group]
        for groups in ([list(shapes)], [matrices, others], [others, matrices]):
            named = dict(zip((name for group in groups for name in group), states, strict=False))
            is_grouped_so = len(groups) == len(sizes) == 1 or sizes == [len(group) for group in groups]
            if is_grouped_so and all(_fits(named[name], shape) for name, shape in shapes.items()):
                return named
        return None


def saved_optimizers(weights: Weights) -> list[SavedOptimizer]:
    if found := _optimizers_in(weights.content, is_with_weights=True):
        return found
    if weights.settings:
        return []
    location = weights.source.rstrip("/")
    folder, name = (location, "model") if fetch(location).is_dir() else posixpath.split(location)
    # A file of another name was not saved as part of this folder, so the state there may be of other weights.
    beside = (posixpath.join(folder, each) for each in _BESIDE if name.startswith(("model", "pytorch_model")))
    file = next(filter(exists, beside), None)
    return _optimizers_in(read_weights(file).content, is_with_weights=False) if file else []


def saved_step(weights: Weights) -> int:
    return next(filter(None, (_count(weights.content.get(key)) for key in _STEP_KEYS)), 0)


def _optimizers_in(value: object, is_with_weights: bool, depth: int = 0) -> list[SavedOptimizer]:
    if isinstance(value, Mapping) and isinstance(state := value.get("state"), Mapping) and "param_groups" in value:
        try:
            groups = [[dict(state.get(number, {})) for number in group["params"]] for group in value["param_groups"]]
        except (KeyError, TypeError, ValueError):
            return []
        return [SavedOptimizer(list(map(list, groups)), is_with_weights, list(value["param_groups"]))] if state else []
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [each for part in parts if depth < _DEEPEST for each in _optimizers_in(part, is_with_weights, depth + 1)]


def _fits(state: Mapping[str, Any], shape: Sequence[int]) -> bool:
    return not state or any(isinstance(value, Tensor) and value.shape == shape for value in state.values())


def _count(value: Any) -> int | None:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    return int(number) if type(number) in (int, float) and 0 < number < 10**10 else None
