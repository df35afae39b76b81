"""Models with what makes sharding hard."""

import dataclasses
import os

import torch
from own_families import SMALL, Augmented
from torch import nn

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task

PRESETS = {"demo": SMALL["demo"] | {"ema": {"decay": 0.9}, "optim": {"lr": 0.01, "clip_norm": 0.1}}}
FULL_VARIABLE = "OUT_OF_MEMORY"


class Block(nn.Module):
    """Its sizes divide among no number of processes, and it returns a view."""

    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.BatchNorm1d(7), nn.Linear(7, 37), nn.Linear(37, 7)
        self.rare, self.never = nn.Linear(7, 7), nn.Parameter(torch.ones(1, 7))

    def forward(self, hidden, is_rare):
        hidden = hidden + self.down(nn.functional.dropout(self.up(self.norm(hidden)).tanh(), 0.1, self.training))
        if is_rare.any():
            hidden = hidden + is_rare[:, None] * self.rare(hidden)
        return hidden.view(-1, 7)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.blocks = nn.Linear(4, 7, bias=False), nn.ModuleList(Block() for _ in range(3))
        self.blocks[0].requires_grad_(False)
        self.tied, self.teacher = nn.Linear(4, 7, bias=False), nn.Linear(4, 7, bias=False).requires_grad_(False)
        self.tied.weight = self.first.weight

    def forward(self, rows, names, more, phase=None):
        if os.environ.get(FULL_VARIABLE):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        hidden = self.first(rows)
        # The last block runs twice.
        for block in (*self.blocks, self.blocks[-1]):
            hidden = block(hidden, more["index"][0] < 2).relu_()
        return (hidden - self.tied(rows) - self.teacher(rows)).square().mean()


def _raise_bias(layer, _):
    layer.bias.data.add_(1)


@dataclasses.dataclass
class StackedConfig(Config):
    habit: str = setting("", "Something that the task does.")


class Stacked(Task[StackedConfig]):
    presets = PRESETS

    def load_data(self):
        return Augmented()

    def load_held_out(self):
        return Augmented()

    def build_model(self):
        model = Stack()
        # A mask that keeps the first row from training.
        model.blocks[1].down.weight.register_hook(lambda gradient: gradient * (torch.arange(7) > 0)[:, None])
        if self.config.habit == "penalty":
            model.register_forward_hook(lambda _, __, loss: loss + model.blocks[1].up.weight.square().sum())
        if self.config.habit == "scalar":
            model.scale = nn.Parameter(torch.tensor(1.0))
        if self.config.habit == "changes in forward":
            model.blocks[1].up.register_forward_pre_hook(_raise_bias)
        if self.config.habit == "reaches into a unit":
            model.first.register_forward_hook(lambda _, __, output: output + model.blocks[1].down.bias)
        return model

    def build_optimizer(self, model):
        if self.config.habit == "phases":
            first, second = model.blocks[1].parameters(), model.parameters()
            return {"first": torch.optim.SGD(first, 0.01, 0.9), "second": torch.optim.AdamW(second, fused=True)}
        return None

    @torch.no_grad()
    def begin_step(self, model, step):
        model.teacher.weight.lerp_(model.first.weight, 0.5)
        if self.config.habit == "averaged":
            self.averaged(model.first)

    def sample(self, model, count):
        yield "weights.txt", repr(model.blocks[1].up(torch.ones(7)).tolist()).encode()
