"""A set that is large enough to be streamed, and a family whose weights depend on the order of its records."""

import dataclasses
import os
import time
from pathlib import Path

import numpy as np
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.data import Item, Preparer, open_data
from genk8s_trainers.data.shuffling import MIN_ITEMS
from genk8s_trainers.engine.task import Task

NUMBERED = f"{__file__}:Numbered"
CLASSES = 100


@dataclasses.dataclass
class Numbers(Preparer):
    """The items are sorted by class. It reads no source."""

    count: int = MIN_ITEMS
    in_an_item: int = 1
    kind = "numbers"

    def items(self, source):
        return [Item(str(number), label=number * CLASSES // self.count) for number in range(self.count)]

    def load(self, item):
        first = int(item.name) * self.in_an_item
        return [
            {"number": np.array(number), "label": np.array(item.label), "padding": np.full(200, number % 256, np.uint8)}
            for number in range(first, first + self.in_an_item)
        ]


class Line(nn.Linear):
    def forward(self, number, label, padding):
        return (super().forward(padding[:, :1] / 256)[:, 0] - (number % 7 + label / CLASSES)).square().mean()


class Numbered(Task[Config]):
    presets = {  # noqa: RUF012
        "demo": {
            "train": {"steps": 20, "global_batch": 96, "micro_batch": 16},
            "optim": {"lr": 0.01},
            "log": {"every_steps": 1},
            "metrics": {"port": None},
        }
    }

    def load_data(self):
        return open_data(self.config, Numbers()).train

    def build_model(self):
        return Line(1, 1)

    def begin_step(self, model, step):
        if Path(os.environ.get("TOY_SWITCHES", "/nonexistent"), "slow").exists():
            time.sleep(0.2)
