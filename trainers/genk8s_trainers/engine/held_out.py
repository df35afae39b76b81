"""Seeding a task's `load_data` and `load_held_out` so that they share no sample."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.engine.batches import map_tensors
from genk8s_trainers.engine.datasets import Dataset, as_dataset
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Task


def seed_loading(task: Task[Any]) -> None:
    seed_all(task.config.train.seed, "load")


def load_held_out(task: Task[Any]) -> Dataset | None:
    """Two hooks that split one set at random need the same seed, and two that draw their samples need different ones.

    So the held-out set is loaded with the training set's seed, and again with another if it begins as that set does.
    """
    seed_loading(task)
    untouched = _next_draws()
    seed_loading(task)
    if (given := task.load_held_out()) is None:
        return None
    has_drawn = _next_draws() != untouched
    held_out = as_dataset(given, task.collate, "load_held_out")
    if not (has_drawn and len(held_out)):
        return held_out
    seed_loading(task)
    training = as_dataset(task.load_data(), task.collate, "load_data")
    if not any(a.equal(b) for a, b in zip(_first_tensor(held_out), _first_tensor(training), strict=False)):
        return held_out
    seed_all(task.config.sample.seed, "evaluation")
    return as_dataset(task.load_held_out(), task.collate, "load_held_out")


def _next_draws() -> tuple[float, float, float]:
    return float(torch.rand((), dtype=torch.float64)), np.random.random(), random.random()


def _first_tensor(dataset: Dataset) -> list[Tensor]:
    """The first sample's largest tensor, if it has one. Smaller ones, such as labels, are often equal by chance."""
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    seed_all("first sample")
    map_tensors(note, dataset.batch(np.zeros(1, np.int64), np.random.default_rng(0)))
    return sorted(tensors, key=lambda tensor: -tensor.numel())[:1]
