"""Families that each break some of the rules."""

import os
import signal

import torch
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.engine.task import Task


class Rows:
    def __len__(self):
        return 100

    def batch(self, indices, rng):
        return {"rows": torch.tensor(rng.normal(size=(len(indices), 2))).float()}


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.idle, self.passes = nn.BatchNorm1d(2), nn.Parameter(torch.ones(1)), 0

    def forward(self, rows):
        self.passes += 1
        return (self.norm(rows) - self.passes).square().mean() + 0 * self.idle.sum()


class Careless(Task[Config]):
    def load_data(self):
        return Rows()

    def build_model(self):
        return Forgetful()

    def sample(self, model, count):
        yield from ()


class Rooted(Forgetful):
    def forward(self, rows):
        return (-super().forward(rows)).sqrt()


class Diverging(Careless):
    def build_model(self):
        return Rooted()


class Raising(Careless):
    def build_model(self):
        return nn.Linear(2, "two")


class Dying(Careless):
    def load_data(self):
        os.kill(os.getpid(), signal.SIGKILL)
