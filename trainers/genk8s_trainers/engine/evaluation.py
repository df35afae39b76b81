"""Scoring a model. All ranks call `evaluate` together."""

from collections.abc import Callable
from typing import Any

from torch import nn

from genk8s_trainers.engine.sampling import evaluating
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.world import World


def evaluate(
    task: Task[Any], model: nn.Module, world: World, on_progress: Callable[[], None] | None = None
) -> dict[str, float]:
    seed_all(task.config.sample.seed, "score")
    with evaluating(model):
        return world.from_first(lambda: dict(task.score(model)))
