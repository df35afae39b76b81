"""Batches of any shape: moving them to a device, passing them to a model, and reading what the model returns."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from genk8s_trainers.errors import UserError

Scalars = dict[str, Tensor]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to all that is nested in dictionaries, lists, tuples and dataclasses, and keep their types."""
    changed: Any
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_leaves(change, item)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_leaves(change, getattr(value, field.name)))
        return changed
    if type(value) in (list, tuple):
        return type(value)(map_leaves(change, item) for item in value)
    # A named tuple with a `to` of its own, such as a packed sequence, keeps some of its fields on the CPU.
    if isinstance(value, tuple) and hasattr(value, "_make") and not hasattr(value, "to"):
        return value._make(map_leaves(change, item) for item in value)
    return change(value)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf, value)


def on_device(batch: Any, device: torch.device) -> Any:
    """Move the tensors, and other objects that have a `to` method, as a batch of graphs does."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=True)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, batch)


def run_model(model: Callable[..., Any], batch: Any, phase: str | None = None) -> Any:
    """A dictionary is passed as keywords, a tuple as positional arguments, and anything else as one argument."""
    keywords = {} if phase is None else {"phase": phase}
    if isinstance(batch, Mapping):
        return model(**batch, **keywords)
    return model(*batch, **keywords) if isinstance(batch, tuple) else model(batch, **keywords)


def scalars_in(result: Any) -> Scalars:
    """The loss and the other single numbers in a model's result. The rest, such as logits, is left out."""
    if isinstance(result, Mapping):
        entries = dict(result)
    elif isinstance(result, tuple) and hasattr(result, "_asdict"):
        entries = result._asdict()
    elif isinstance(result, tuple | list) and result:
        # With `return_dict=False`, a Hugging Face model puts its loss first.
        entries = {"loss": result[0]}
    else:
        entries = {"loss": getattr(result, "loss", result)}
    scalars = {
        str(name): value if isinstance(value, Tensor) else torch.tensor(float(value))
        for name, value in entries.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.ndim == 0)
    }
    if "loss" in scalars:
        return scalars
    if isinstance(loss := entries.get("loss"), Tensor):
        raise UserError(f"The model returned a tensor of shape {list(loss.shape)}. Make it return its mean loss.")
    raise UserError(
        f"The model returned {type(result).__name__}, without a loss. Return the mean loss, alone or under `loss`.\n"
        "A Hugging Face model computes one if the batch has `labels`."
    )


def over_phases(by_phase: Mapping[str | None, Scalars]) -> Scalars:
    """Each phase's scalars as `PHASE/NAME`, and the sum of their losses as `loss`."""
    if None in by_phase:
        return by_phase[None]
    named = {f"{phase}/{name}": value for phase, scalars in by_phase.items() for name, value in scalars.items()}
    first, *others = (scalars["loss"] for scalars in by_phase.values())
    return {"loss": sum(others, first), **named}
