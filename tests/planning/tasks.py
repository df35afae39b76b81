"""Users' tasks whose memory can be worked out by hand, and some that depend on their values."""

import dataclasses

import torch
from torch import nn

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import MadeUpData, Task


@dataclasses.dataclass
class Settings(Config):
    width: int = setting(1024, "Of each layer.")
    depth: int = setting(4, "Layers.")
    rows: int = setting(128, "In a sample.")
    habit: str = setting("none", "What the forward pass does besides.")


class Stack(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.habit = config.habit
        self.layers = nn.ModuleList(nn.Linear(config.width, config.width, bias=False) for _ in range(config.depth))

    def forward(self, rows, mask):
        if self.habit == "selects_by_batch":
            rows = rows[mask][: int(mask.sum())]
        for layer in self.layers:
            rows = layer(rows)
        if self.habit == "selects_by_output":
            rows = rows[rows[..., 0] > 0]
        elif self.habit == "divides_by_output":
            rows = rows * (1 / rows.std().item())
        elif self.habit == "checks":
            assert rows.mean().isfinite()
        return rows.mean()


class Wide(Task[Settings]):
    presets = {"demo": {"train": {"steps": 100, "global_batch": 8, "micro_batch": 8}}}  # noqa: RUF012

    def load_data(self):
        print("Loading.")
        rows = self.config.rows
        return [(torch.zeros(rows, self.config.width), torch.arange(rows) % 4 == 0)] * 64

    def build_model(self):
        return Stack(self.config)


class OwnOptimizer(Wide):
    def build_optimizer(self, model):
        return torch.optim.Adam(model.parameters(), amsgrad=True)


class FarFromItsData(Wide):
    @classmethod
    def made_up_data(cls, config):
        return MadeUpData((torch.zeros(config.rows, config.width), torch.ones(config.rows).bool()), size=80)

    def load_data(self):
        raise AssertionError("The data are on the cluster.")


class Unbuildable(Wide):
    def build_model(self):
        model = super().build_model()
        assert model.layers[0].weight.any()
        return model
