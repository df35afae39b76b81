"""Everything that a checkpoint holds, as it was after the last finished step."""

import contextlib
import threading
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.updater import Updater


def saved_weights(model: nn.Module) -> dict[str, Tensor]:
    """The trainable parameters and the persistent buffers."""
    return {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
    }


class State:
    def __init__(self, model: nn.Module, updater: Updater, ema: Ema, derived: Mapping[str, Tensor]) -> None:
        self.step = self.samples = 0
        self._model = model
        self._lock = threading.Lock()
        self._is_whole = True
        weights = saved_weights(model)
        # A forward pass may change a buffer, so a copy stands for it in case the step never finishes.
        self._buffers = {name: weights[name].clone() for name, _ in model.named_buffers() if name in weights}
        self.groups: Groups = {
            "model": weights | self._buffers,
            "optimizer": updater.tensors(),
            "ema": ema.tensors,
            "derived": dict(derived),
            "engine": updater.counters,
        }

    @property
    def averaged(self) -> Groups:
        """What a snapshot holds: the model with the averages in place of its parameters."""
        return {"model": self.groups["model"] | self.groups["ema"], "derived": self.groups["derived"]}

    @contextlib.contextmanager
    def advancing(self, samples: int) -> Iterator[None]:
        """The only place where the state may change."""
        with self._lock:
            self._is_whole = False
            yield
            for name, copy in self._buffers.items():
                copy.copy_(self._model.get_buffer(name).detach())
            self.step += 1
            self.samples += samples
            self._is_whole = True

    def freeze(self, seconds: float) -> bool:
        """Keep the state from ever advancing again, and say whether it is that of a finished step."""
        return self._lock.acquire(timeout=seconds) and self._is_whole

    @torch.no_grad()
    def reset_buffers(self) -> None:
        for name, copy in self._buffers.items():
            self._model.get_buffer(name).copy_(copy)
