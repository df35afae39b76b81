"""The drill's task. Its weights depend on all that a recovery must keep: optimiser, schedule, data order and noise."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from genk8s_trainers.drill import DrillConfig
from genk8s_trainers.drill.cues import Follower
from genk8s_trainers.engine.task import Batch, Task
from genk8s_trainers.store import open_store

_POINTS, _WIDTH, _NOISE = 100_000, 32, 0.3
_STALL_SECONDS = 2.0


class Circle:
    def __len__(self) -> int:
        return _POINTS

    def batch(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batch:
        angles = torch.from_numpy(indices * (2 * np.pi / _POINTS)).float()
        return {"points": torch.stack([angles.cos(), angles.sin()], dim=1)}


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, 2))

    def forward(self, points: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.layers(points + _NOISE * torch.randn_like(points)), points)


class DrillTask(Task[DrillConfig]):
    def __init__(self, config: DrillConfig, derived: Mapping[str, Tensor]) -> None:
        super().__init__(config, derived)
        self._follower = Follower(open_store(config.cues, 0, _STALL_SECONDS)) if config.cues else None

    def load_data(self) -> Circle:
        return Circle()

    def build_model(self) -> nn.Module:
        return Denoiser()

    def begin_step(self, model: nn.Module, step: int) -> None:
        if self._follower:
            self._follower.before(step)
