"""A family that works on a CPU, and has a device mistake in the place that `mistake` names."""

from dataclasses import dataclass

import torch
from torch import nn

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task


@dataclass
class PlantedConfig(Config):
    mistake: str = setting("none", "Where the mistake is.")


class Noisy(nn.Linear):
    def __init__(self, mistake):
        super().__init__(2, 2)
        self.mistake = mistake
        if mistake == "buffer":
            self.scale = torch.ones(2)
        else:
            self.register_buffer("scale", torch.ones(2))

    def device_for(self, place):
        return "cpu" if self.mistake == place else self.weight.device

    def forward(self, x):
        generator = torch.Generator() if self.mistake == "generator" else None
        noise = torch.randn(x.shape, generator=generator, device=self.device_for("forward"))
        levels = torch.ones(2, device=self.device_for("index"))[(x > 0).long()]
        total = torch.zeros((), device=self.device_for("total"))
        total += (super().forward(x * self.scale + noise * levels) - x).square().mean()
        return total


class Planted(Task[PlantedConfig]):
    def load_data(self):
        return [{"x": point} for point in torch.randn(8, 2)]

    def load_held_out(self):
        return self.load_data()

    def build_model(self):
        return Noisy(self.config.mistake)

    def preview(self, model, batch):
        points = batch["x"] if self.config.mistake == "preview" else batch["x"].cpu()
        yield "points.txt", str(points.numpy()).encode()

    def sample(self, model, count):
        noise = torch.randn(count, 2, device=model.device_for("sample"))
        yield "points.txt", str((noise @ model.weight).tolist()).encode()
