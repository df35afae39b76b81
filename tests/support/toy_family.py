"""The toy's settings. They are apart from its task so that a launcher need not import torch, which takes seconds."""

import dataclasses

from genk8s_trainers.config import Config, setting
from genk8s_trainers.family import Family

PRESETS = {
    "demo": {
        "train": {"steps": 30, "global_batch": 16, "micro_batch": 4},
        "optim": {"lr": 0.01, "weight_decay": 0.01},
        "schedule": {"name": "cosine", "warmup_steps": 3},
        "ema": {"decay": 0.9},
        "log": {"every_steps": 1},
        "metrics": {"port": None},
    }
}


@dataclasses.dataclass
class ToyConfig(Config):
    width: int = setting(16, "Hidden units.", fixed=True)
    points: int = setting(100, "Size of the training set.")
    ballast_mib: int = setting(0, "Makes the checkpoint larger.", fixed=True)


FAMILY = Family("toy", "A toy.", ToyConfig, "toy:Toy", None, "demo", PRESETS)
