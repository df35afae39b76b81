"""Variants of the toy whose frozen parts are large enough to be left out of a checkpoint unless they must be in it."""

import os
import random

import numpy as np
import torch
from torch import nn

from tests.support.toy import Toy

ROWS = 300_000
"""Four floats each: over 4 MiB."""
VALUE_VARIABLE = "FROZEN_VALUE"


class Net(nn.Module):
    def __init__(self, table):
        super().__init__()
        self.part = nn.Sequential(nn.Embedding.from_pretrained(table), nn.Dropout(0.5)).eval()
        self.layers = nn.Sequential(nn.Dropout(0.1), nn.Linear(4, 1)).eval()

    def forward(self, inputs, targets):
        return (self.layers(inputs + self.shift()) - targets).square().mean()

    def shift(self):
        return self.part(torch.arange(2)).sum(0)


def loaded_table():
    return torch.full((ROWS, 4), float(os.environ.get(VALUE_VARIABLE, 0.25)))


class Loaded(Toy):
    def build_model(self):
        return Net(loaded_table())


class Thawed(Toy):
    def build_model(self):
        return Net(loaded_table()).requires_grad_()


class Drawn(Toy):
    def build_model(self):
        model = Net(torch.from_numpy(np.random.default_rng().normal(size=(ROWS, 4))).float())
        model.register_buffer("noise", torch.randn(3), persistent=False)
        model.register_buffer("ramp", torch.arange(3), persistent=False)
        model.arrays = {"shift": [np.random.default_rng().normal(size=2)]}
        model.features, model.choice = torch.randn(3), random.random()
        return model


class Hidden(Toy):
    """Its loaded values are in no state dict."""

    def build_model(self):
        model, (place, _, value) = super().build_model(), os.environ.get(VALUE_VARIABLE, "").partition("=")
        values = {name: torch.full((3, 3), 1.0) for name in ("buffer", "attribute", "module")}
        if place:
            values[place] = torch.full((3, 3), float(value))
        model.register_buffer("buffer", values["buffer"], persistent=False)
        model.attribute, model.module = values["attribute"].numpy(), [nn.Embedding.from_pretrained(values["module"])]
        model.follows_settings = torch.tensor(self.config.optim.lr)
        return model


class Learner(Net):
    def forward(self, inputs, targets):
        loss = super().forward(inputs, targets)
        self.part[0].weight.data[:2].lerp_(self.layers[1].weight.data, 0.1)
        return loss


class ChangedInForward(Toy):
    def build_model(self):
        return Learner(loaded_table())


class ChangedLater(Loaded):
    def begin_step(self, model, step):
        if step >= 4 and step % 2:
            model.part[0].weight.data = model.part[0].weight.data * 0.9
