"""Small families in the style of ordinary PyTorch, which the tests vary through their settings."""

import dataclasses
import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from genk8s_trainers.config import Config, setting
from genk8s_trainers.engine.task import Task

SMALL = {"demo": {"train": {"steps": 12, "global_batch": 12, "micro_batch": 4}, "metrics": {"port": None}}}
FAIL_VARIABLE = "FAIL_IN_SECOND_PHASE_OF_STEP"


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        draws = [float(torch.rand(())), np.random.rand(), random.random()]
        return torch.tensor([index / 24, *draws]), f"sample {index}", {"index": [index]}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8, bias=False), nn.Linear(8, 4, bias=False)

    def forward(self, rows, *_):
        return (self.second(self.first(rows).tanh()) - rows).square().mean()


class Plain(Task):
    presets = SMALL

    def load_data(self):
        return Augmented()

    def build_model(self):
        return Net()


class Unusual(torch.optim.Optimizer):
    """It has every habit that hand-written optimisers have, and that torch's own lack."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        self.state["total"] = self.state.get("total", 0.5) + 1
        for group in self.param_groups:
            group["count"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["mean"] = (state.get("mean", 0) + parameter.grad.double()) / 2
                state["recent"] = [*state.get("recent", [])[-2:], parameter.grad.clone()]
                move = state["mean"] / group["count"] + sum(state["recent"]) / self.state["total"] + 1 / self.calls
                parameter.data = parameter.data - group["lr"] * (move.float() + torch.randn_like(parameter))


@dataclasses.dataclass
class OptimizedConfig(Config):
    kind: str = setting("Adam", "A class of torch.optim.")


class Optimized(Plain, Task[OptimizedConfig]):
    def build_optimizer(self, model):
        kind, lr = getattr(torch.optim, self.config.kind, Unusual), self.config.optim.lr
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 3}}.get(self.config.kind, {})
        return kind(model.parameters(), lr=lr, **options)


class Branching(nn.Module):
    """One head is never used, and another only for the first two samples, which few passes have."""

    def __init__(self):
        super().__init__()
        self.norm, self.rare, self.never = nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.table, self.last = nn.Embedding(24, 4, sparse=True), nn.Linear(4, 4)

    def forward(self, rows, names, more):
        (indices,) = more["index"]
        self.norm(rows)
        hidden = rows + self.table(indices)
        if (is_rare := indices < 2).any():
            hidden = hidden + is_rare[:, None] * self.rare(rows)
        output = checkpoint(self.last, hidden, use_reentrant=True)
        return {"loss": output.square().mean(), "logits": output, "count": len(names), "cache": None}


class Branched(Plain):
    def build_model(self):
        return Branching()

    def build_optimizer(self, model):
        dense = [parameter for parameter in model.parameters() if parameter is not model.table.weight]
        return [torch.optim.SGD(dense, 0.1, 0.9, weight_decay=0.1), torch.optim.SparseAdam([model.table.weight])]


class SelfInitialising(Net):
    def forward(self, rows, *_):
        self.first.weight.data[0] = rows.mean(0)
        return super().forward(rows)


class Drifting(Plain):
    def build_model(self):
        return SelfInitialising()


class TwoPlayers(Net):
    def forward(self, rows, *_, phase):
        if phase == "second" and os.environ.get(FAIL_VARIABLE) == str(self.step):
            raise ZeroDivisionError("in the second phase")
        return super().forward(rows) * (1000 if phase == "second" else 1)


class Phased(Plain):
    def build_model(self):
        return TwoPlayers()

    def begin_step(self, model, step):
        model.step = step

    def build_optimizer(self, model):
        return {
            "first": torch.optim.SGD(model.first.parameters(), 0.1, 0.9),
            "second": torch.optim.SGD(model.parameters(), 0.01),
        }

    def lr_factor(self, step, total_steps):
        return 1 - step / total_steps
