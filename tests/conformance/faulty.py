"""Families that each break some of the rules."""

import os
import signal

import numpy as np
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
        self.last = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, rows):
        self.passes += 1
        self.last.data.copy_(rows[0])
        return (self.norm(rows) - self.passes).square().mean() + 0 * self.idle.sum()


class Careless(Task[Config]):
    def load_data(self):
        return Rows()

    def build_model(self):
        return Forgetful()

    def sample(self, model, count):
        yield from ()


class Jittered:
    def __init__(self):
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.tensor(self.rng.normal(size=2)).float()


class Plain(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).square().mean()


class OwnGenerator(Task):
    def load_data(self):
        return Jittered()

    def build_model(self):
        return Plain(2, 2)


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
