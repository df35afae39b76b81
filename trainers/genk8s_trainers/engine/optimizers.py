"""The optimisers of `optim.name`. Their whole state exists from the start, so a checkpoint is loaded into it."""

import importlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import OptimConfig
from genk8s_trainers.utils.extras import needing_extra

ParamGroups = list[dict[str, Any]]


class ConfiguredOptimizer:
    needs_closure = False

    def __init__(
        self,
        parameters: dict[str, nn.Parameter],
        decays: Callable[[str, nn.Parameter], bool],
        optim: OptimConfig,
        may_fuse: bool = True,
    ) -> None:
        self._optim, self.parameters = optim, parameters
        groups: dict[bool, list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            groups.setdefault(bool(decays(name, parameter)), []).append(parameter)
        self._optimizer = _build(
            [{"params": group, "weight_decay": optim.weight_decay * does} for does, group in groups.items()],
            optim,
            may_fuse,
        )

    def learning_rate(self, factor: float) -> float:
        return self._optim.lr * factor

    def step(self, factor: float, skip: Tensor, closure: Callable[[], float] | None) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = self.learning_rate(factor)
        if self._optimizer.defaults.get("fused"):
            # The fused kernels read this on the device, so the host need not wait for it.
            self._optimizer.found_inf = skip.float()
            self._optimizer.step()
        elif not skip:
            self._optimizer.step()

    def tensors(self) -> dict[str, Tensor]:
        """The state, named after the parameters, so that it does not depend on their grouping."""
        return {
            f"{name}.{key}": value
            for name, parameter in self.parameters.items()
            for key, value in self._optimizer.state[parameter].items()
            if isinstance(value, Tensor)
        }


def _build(groups: ParamGroups, optim: OptimConfig, may_fuse: bool) -> Any:
    options: dict[str, Any] = {"lr": 0.0, "betas": (optim.beta1, optim.beta2), "eps": optim.eps}
    if optim.name == "adamw8bit":
        return AdamW8bit(groups, options)
    if optim.name == "sgd":
        return _with_state(torch.optim.SGD(groups, lr=0.0, momentum=optim.beta1, fused=may_fuse))
    if optim.name == "radam":
        return _with_state(torch.optim.RAdam(groups, foreach=True, **options))
    kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[optim.name]
    return _with_state(kind(groups, fused=may_fuse, **options))


def _with_state(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Make the optimiser create its state now, so that a checkpoint has tensors to load into.

    Torch creates the state at the first step, so this takes a step at rate 0 and zeroes the result.
    """
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    for state in optimizer.state.values():
        for value in state.values():
            if isinstance(value, Tensor):
                value.zero_()
    return optimizer


class AdamW8bit:
    """The 8-bit AdamW of bitsandbytes (Dettmers et al., arXiv:2110.02861).

    Tensors of fewer than 4,096 numbers keep float32 moments.
    """

    def __init__(self, groups: ParamGroups, options: dict[str, Any]) -> None:
        self._inner = _bitsandbytes().optim.AdamW8bit(groups, **options)
        self.param_groups, self.defaults = self._inner.param_groups, self._inner.defaults
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group_number, group in enumerate(self.param_groups):
            for number, parameter in enumerate(group["params"]):
                self._inner.init_state(group, parameter, group_number, number)
                own = self._inner.state[parameter]
                # Its kernels assume contiguous memory. It also shares its quantisation maps between all parameters, so
                # each gets a copy that a checkpoint can load into.
                own |= {key: value.contiguous().clone() for key, value in own.items() if isinstance(value, Tensor)}
                self.state[parameter] = own | {"step": torch.zeros((), dtype=torch.int64)}

    @torch.no_grad()
    def step(self) -> None:
        # bitsandbytes replaces a channels-last parameter by a contiguous copy. The saver still points to the first
        # memory, so the result is copied back.
        reordered = {parameter: parameter.data for parameter in self.state if not parameter.is_contiguous()}
        for parameter, state in self.state.items():
            self._inner.state[parameter]["step"] = int(state["step"])
        self._inner.step()
        for parameter, state in self.state.items():
            state["step"].fill_(self._inner.state[parameter]["step"])
        for parameter, memory in reordered.items():
            parameter.data = memory.copy_(parameter)


def _bitsandbytes() -> Any:
    """Import bitsandbytes with the package `kernels` hidden.

    Otherwise the import fetches code from the model hub, for layers that we never use.
    """
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.disabled = True
    try:
        with needing_extra("adamw8bit"):
            return importlib.import_module("bitsandbytes")
    finally:
        complaints.disabled = False
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
