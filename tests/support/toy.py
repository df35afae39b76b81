"""A family that trains in milliseconds, uses every kind of state, and misbehaves when a file tells it to."""

import ctypes
import os
import signal
import time
import traceback
from pathlib import Path

import torch
import torch.utils.data
from torch import nn
from toy_family import PRESETS, ToyConfig

from genk8s_trainers.engine.task import Task

SWITCHES_VARIABLE = "TOY_SWITCHES"
MICRO_BATCH_SECONDS = 0.1


def switch(name):
    return Path(os.environ.get(SWITCHES_VARIABLE, "/nonexistent"), name)


def fires(fault):
    """A switch named `FAULT-RANK` fires once, and `FAULT-always` for every rank until it is removed."""
    once = switch(f"{fault}-{os.environ.get('RANK', 0)}")
    if once.exists():
        once.unlink()
        return True
    return switch(f"{fault}-always").exists()


def hold(place):
    while switch(f"hold-{place}").exists():
        switch(f"in-{place}").touch()
        time.sleep(0.05)


def stuck_in_forward():
    time.sleep(3600)


class Points:
    def __init__(self, count):
        self.inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.inputs)

    def batch(self, indices, rng):
        if torch.utils.data.get_worker_info():
            hold("loader")
        inputs = self.inputs[indices] + torch.from_numpy(rng.normal(0, 0.01, (len(indices), 4))).float()
        return {"inputs": inputs, "targets": inputs.mean(1, keepdim=True).tanh()}


class Regressor(nn.Module):
    def __init__(self, width, offset):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 1))
        self.register_buffer("offset", offset.clone())

    def forward(self, inputs, targets):
        if switch("slow").exists():
            time.sleep(MICRO_BATCH_SECONDS)
        if fires("raise"):
            raise ZeroDivisionError("the toy was told to <fail>")
        if fires("segfault"):
            ctypes.string_at(0)
        if fires("hang"):
            stuck_in_forward()
        errors = self.layers(self.frozen(inputs) + self.offset) - targets
        loss = errors.square().mean()
        return {"loss": loss * torch.nan if fires("nan") else loss, "error": errors.abs().mean()}


class Toy(Task[ToyConfig]):
    presets = PRESETS

    @classmethod
    def derive(cls, config):
        return {"offset": torch.randn(4), "ballast": torch.ones(config.ballast_mib * 2**20, dtype=torch.uint8)}

    def load_data(self):
        hold("startup")
        return Points(self.config.points)

    def load_held_out(self):
        if fires("raise-in-load"):
            raise OSError("the toy cannot load")
        return Points(32)

    def measure(self, model, batch):
        if fires("raise-in-measure"):
            raise ZeroDivisionError("the toy cannot measure")
        return super().measure(model, batch)

    def lr_factor(self, step, total_steps):
        # Unlike `forward`, this is not called in the trial pass of the start-up.
        if fires("freeze"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().lr_factor(step, total_steps)

    def build_model(self):
        return Regressor(self.config.width, self.derived["offset"])

    def sample(self, model, count):
        # The trial of the preview at a job's start is let through.
        if all(frame.name != "try_out" for frame in traceback.extract_stack()):
            hold("preview")
            if fires("segfault-in-preview"):
                ctypes.string_at(0)
        yield "outputs.txt", repr(model.layers(torch.randn(count, 4)).tolist()).encode()
