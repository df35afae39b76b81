"""A moving average of the trainable weights."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import EmaConfig
from genk8s_trainers.errors import UserError


class Ema:
    """Without a decay in the config it holds nothing and does nothing."""

    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self._config = config
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad and config.decay}
        self.tensors = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    @property
    def by_parameter(self) -> dict[nn.Parameter, Tensor]:
        return {parameter: self.tensors[name] for name, parameter in self._parameters.items()}

    @torch.no_grad()
    def restart(self) -> None:
        for name, parameter in self._parameters.items():
            self.tensors[name].copy_(parameter)

    @torch.no_grad()
    def update(self, step: int) -> None:
        if decay := self._config.decay:
            number = step + self._config.first_update
            decay = min(decay, (1 + number) / (10 + number)) if self._config.warmup else decay
            weights: list[Tensor] = list(self._parameters.values())
            torch._foreach_lerp_(list(self.tensors.values()), weights, 1 - decay)


class AveragedParts:
    """Twins of a model's parts that compute with the averages. A parameter that has no average stands for itself."""

    def __init__(self, averages: Mapping[nn.Parameter, Tensor], is_sharded: bool = False) -> None:
        self._averages, self._is_sharded = averages, is_sharded
        self._twins: dict[nn.Module, nn.Module] = {}

    def twin_of(self, part: nn.Module, shared: object) -> nn.Module:
        """`shared` is not copied even if the part refers to it."""
        if self._is_sharded:
            raise UserError(
                "`averaged` shares the average's memory, and with train.shard no process has all of that.\n"
                "Keep a frozen copy in the model and update it in begin_step, or set train.shard=false."
            )
        if part not in self._twins:
            # What is already in the memo is not copied, so the twin takes no memory of its own.
            memo: dict[int, Any] = {id(value): value for value in (shared, *part.buffers())}
            memo |= {id(p): nn.Parameter(self._averages.get(p, p).detach(), False) for p in part.parameters()}
            self._twins[part] = copy.deepcopy(part, memo).eval()
        return self._twins[part]
