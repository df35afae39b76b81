"""A moving average of the trainable weights."""

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import EmaConfig


class Ema:
    """Without a decay in the config it holds nothing and does nothing."""

    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self._config = config
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad and config.decay}
        self.tensors = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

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
