"""A model's units: the blocks that sharding gathers one at a time, and that activation checkpointing computes again."""

import collections
import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_SMALLEST_LAYER = 2**18
"""A single layer is worth a collective of its own only from this many parameters."""


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost modules that lie in a list beside others of their class, and share no parameter with the rest."""
    uses = _uses_of_parameters(model)

    def is_block(module: nn.Module) -> bool:
        size = sum(parameter.numel() for parameter in module.parameters())
        is_worth_it = size >= _SMALLEST_LAYER or (size > 0 and any(True for _ in module.children()))
        return is_worth_it and _is_callable(module) and _is_separate(module, uses)

    def search(module: nn.Module) -> Iterator[nn.Module]:
        kinds = collections.Counter(map(type, module.children()))
        for child in module.children():
            is_repeated = isinstance(module, _CONTAINERS) and kinds[type(child)] > 1
            yield from [child] if is_repeated and is_block(child) else search(child)

    return list(dict.fromkeys(search(model)))


def checked_units(units: Sequence[nn.Module], model: nn.Module) -> list[nn.Module]:
    """A task's own choice, with inner units before those that hold them."""
    names, uses = {module: name for name, module in model.named_modules()}, _uses_of_parameters(model)
    if not all(isinstance(unit, nn.Module) and unit in names for unit in units):
        raise UserError("`units` gave something that is no part of the model. Return some of model.modules().")
    if unfit := [names[unit] for unit in units if not (_is_callable(unit) and _is_separate(unit, uses))]:
        raise UserError(
            f"{some_of(unfit)} cannot be units. A unit has a forward, and shares no parameter with other parts."
        )
    return sorted(dict.fromkeys(unit for unit in units if unit is not model), key=lambda unit: -names[unit].count("."))


def differentiates_in_forward(model: nn.Module) -> bool:
    return any(getattr(part, "differentiates_in_forward", False) for part in model.modules())


def recompute_in_backward(units: Sequence[nn.Module], model: nn.Module) -> None:
    """Keep only each unit's inputs for the backward pass."""
    if differentiates_in_forward(model):
        raise UserError(
            "This model takes gradients in its forward pass, which torch cannot checkpoint. "
            "Set train.checkpoint_activations=false, and lower train.micro_batch."
        )
    if not units:
        raise UserError(
            "train.checkpoint_activations would have no effect, because the model has no repeated blocks.\n"
            "Name its parts in the task's units(model), or leave the setting out."
        )
    for unit in units:
        has_state = any(name in unit.state_dict() for name, _ in unit.named_buffers())
        # As a bound method it follows a copy of the unit, such as its averaged twin.
        unit.forward = types.MethodType(_checkpointed_with_buffers if has_state else _checkpointed, unit)


def _checkpointed(unit: nn.Module, *args: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return type(unit).forward(unit, *args, **keywords)
    return checkpoint(functools.partial(type(unit).forward, unit, **keywords), *args, use_reentrant=False)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _checkpointed_with_buffers(unit: nn.Module, *args: Any, **keywords: Any) -> Any:
    """The second pass begins from copies of the first one's buffers, so that BatchNorm counts each batch once."""
    forward = functools.partial(type(unit).forward, unit, **keywords)
    if not torch.is_grad_enabled():
        return forward(*args)
    before = {part: {name: b.clone() for name, b in part.named_buffers(recurse=False)} for part in unit.modules()}

    @contextlib.contextmanager
    def as_before() -> Iterator[None]:
        present = {part: dict(part._buffers) for part in before}
        try:
            for part, buffers in before.items():
                part._buffers.update(buffers)
            yield
        finally:
            for part, live in present.items():
                part._buffers.update(live)

    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (contextlib.nullcontext(), as_before()))


def _is_callable(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and "forward" not in vars(module)


def _uses_of_parameters(model: nn.Module) -> collections.Counter[nn.Parameter]:
    return collections.Counter(p for part in model.modules() for p in part.parameters(recurse=False))


def _is_separate(module: nn.Module, uses: collections.Counter[nn.Parameter]) -> bool:
    return all(count == uses[parameter] for parameter, count in _uses_of_parameters(module).items())
