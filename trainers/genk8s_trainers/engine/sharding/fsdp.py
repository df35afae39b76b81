"""Torch's FSDP2 on a model, switched on only while the model computes.

At other times the model is plain, and its own `Parameter` objects hold this process's rows, in FSDP's memory. So
optimisers, the average, the sum over the nodes and the transfer of state need to know nothing of sharding.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from genk8s_trainers.distributed.node import Node
from genk8s_trainers.engine.batches import Scalars, map_tensors
from genk8s_trainers.engine.units import differentiates_in_forward
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

_SWITCHED = ("_forward_pre_hooks", "_forward_hooks")


def rows_of(whole: Tensor, rank: int, size: int) -> Tensor:
    """As FSDP cuts: the same number for each process, until none are left."""
    count = -(-len(whole) // size)
    return whole[rank * count : (rank + 1) * count]


@dataclasses.dataclass
class _Place:
    module: nn.Module
    name: str
    own: nn.Parameter
    sharded: Any = None


class _Root(nn.Module):
    """Holds what is in no unit. Whatever the model takes and returns, FSDP sees no input and only scalars."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Scalars]) -> Scalars:
        return compute()


class Fsdp:
    def __init__(self, model: nn.Module, units: Sequence[nn.Module], node: Node, device: torch.device) -> None:
        """The model is on the CPU. One unit at a time passes through the device."""
        _check_can_be_sharded(model)
        self.units: list[Any] = [*units, _Root(model)]
        self.lengths: dict[nn.Parameter, int] = {}
        """Each cut parameter's rows in all."""
        self.on_gradient: Callable[[nn.Parameter, Tensor], None] = lambda *_: None
        """Gets this process's rows of a gradient, summed over the node. They are zeros for a parameter not in use."""
        self.used: set[nn.Parameter] = set()
        self.is_trial = False
        self._node, self._names = node, {parameter: name for name, parameter in model.named_parameters()}
        self._places: list[_Place] = []
        self._memory: dict[nn.Parameter, Tensor] = {}
        self._watched: set[nn.Parameter] = set()
        self._plain = [_form_of(unit) for unit in self.units]
        mesh = init_device_mesh(device.type, (node.size,))
        scalars = {parameter for parameter in model.parameters() if not parameter.ndim}
        for parameter in scalars:
            parameter.data = parameter.data.to(device)
        for unit in self.units:
            self._shard(unit, functools.partial(fully_shard, mesh=mesh, ignored_params=scalars))
        self._active = [_form_of(unit) for unit in self.units]
        self._switch(is_on=False)

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Inside, the parameters are DTensors, and a unit gathers them while it computes."""
        self._switch(is_on=True)
        try:
            yield
        except RuntimeError as error:
            if not any(sign in str(error) for sign in ("DTensor", "storage of size 0")):
                raise
            raise UserError(
                "With train.shard, a unit's parameters are whole only in its own call, and gradients pass only through "
                f"its outputs. The model needs them outside of that unit: {str(error).splitlines()[0][:120]}\n"
                "Compute such terms in the unit and return them, or name other parts in the task's units(model)."
            ) from None
        finally:
            self._switch(is_on=False)

    def run(self, compute: Callable[[], Scalars]) -> Scalars:
        """A forward pass, inside `active`."""
        scalars: Scalars = self.units[-1](compute)
        return scalars

    def adopt_freezing(self) -> None:
        """Let what the task has frozen or thawed inside `active` hold for this process's own parameters."""
        for place in self._places:
            place.own.requires_grad_(place.sharded.requires_grad)

    def reclaim_memory(self) -> None:
        """A hand-written optimiser may give a parameter new memory, from which FSDP would never gather."""
        for parameter, memory in self._memory.items():
            if parameter.data_ptr() != memory.data_ptr():
                parameter.data = memory.copy_(parameter.detach())

    def _shard(self, unit: Any, shard: Callable[[nn.Module], object]) -> None:
        places = [
            _Place(module, name, parameter)
            for module in unit.modules()
            for name, parameter in module._parameters.items()
            if parameter in self._names and parameter.ndim
        ]
        for place in places:
            place.own.data = place.own.data.contiguous()
            self.lengths[place.own] = len(place.own)
        unit.register_forward_hook(functools.partial(self._after_forward, places))
        shard(unit)
        unit.register_forward_pre_hook(functools.partial(self._before_forward, places))
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        # Otherwise a parameter that only some processes have used would give their collectives different sizes.
        unit.set_reduce_scatter_unused_params(True, recurse=False)
        for place in places:
            place.sharded = place.module._parameters[place.name]
            if place.own not in self._memory:
                place.own.data = self._memory[place.own] = place.sharded.detach().to_local()
                if place.own.requires_grad:
                    place.sharded.register_post_accumulate_grad_hook(functools.partial(self._take_gradient, place.own))
        self._places += places

    def _switch(self, is_on: bool) -> None:
        for unit, (kind, hooks) in zip(self.units, self._active if is_on else self._plain, strict=True):
            unit.__class__ = kind
            vars(unit).update(hooks)
        for place in self._places:
            place.module._parameters[place.name] = place.sharded if is_on else place.own
            place.sharded.requires_grad_(place.own.requires_grad)

    def _before_forward(self, places: list[_Place], *_: object) -> None:
        for place in places:
            gathered: Any = place.module._parameters[place.name]
            if gathered.requires_grad and place.own not in self._watched:
                self._watched.add(place.own)
                gathered.register_hook(functools.partial(_apply_hooks, place.own))
                gathered.register_post_accumulate_grad_hook(lambda _, own=place.own: self.used.add(own))

    def _after_forward(self, places: list[_Place], _: nn.Module, __: object, output: Any) -> Any:
        if self.is_trial and (changed := [self._names[place.own] for place in places if self._has_changed(place)]):
            raise UserError(
                f"The forward pass changes {some_of(changed)}, and with train.shard that would be lost.\n"
                "Change parameters in begin_step, or keep such values in a buffer."
            )
        # FSDP's hook for the backward pass would be dropped if a view were later changed in place.
        return map_tensors(lambda tensor: tensor if tensor._base is None else tensor.clone(), output)

    def _has_changed(self, place: _Place) -> bool:
        gathered: Any = place.module._parameters[place.name]
        own_rows = rows_of(gathered.detach(), self._node.rank, self._node.size)
        return not bool(own_rows.isclose(place.own.detach(), rtol=0, atol=0, equal_nan=True).all())

    def _take_gradient(self, own: nn.Parameter, sharded: Any) -> None:
        rows, sharded.grad = sharded.grad.to_local(), None
        if own.requires_grad:
            self.on_gradient(own, rows)


def _apply_hooks(own: nn.Parameter, gradient: Tensor) -> Tensor:
    """The model's hooks, such as masks, are on its own parameter, which takes no part in a pass."""
    for hook in (own._backward_hooks or {}).values():
        gradient = gradient if (changed := hook(gradient)) is None else changed
    return gradient


def _form_of(unit: nn.Module) -> tuple[type, dict[str, Any]]:
    return type(unit), {name: getattr(unit, name).copy() for name in _SWITCHED}


def _check_can_be_sharded(model: nn.Module) -> None:
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        raise UserError(f"train.shard needs torch 2.13 or later, and this is {torch.__version__}. Upgrade torch.")
    if differentiates_in_forward(model):
        raise UserError(
            "This model takes gradients in its forward pass, and FSDP frees a block's weights before the second "
            "derivative needs them. Set train.shard=false."
        )
    if hooked := [name for name, parameter in model.named_parameters() if parameter._post_accumulate_grad_hooks]:
        raise UserError(
            f"With train.shard, no whole gradient accumulates in {some_of(hooked)}. Use register_hook there."
        )
    if scalars := [name for name, p in model.named_parameters() if p.requires_grad and not p.ndim]:
        raise UserError(f"FSDP cuts parameters by rows, and {some_of(scalars)} have none. Give them the shape [1].")
