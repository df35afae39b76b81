"""Finding out, before training, whether a family reports a score."""

import dataclasses
import tempfile
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World, pick_device
from genk8s_trainers.engine.batches import on_device, over_phases, run_model, scalars_in
from genk8s_trainers.engine.datasets import Dataset
from genk8s_trainers.engine.held_out import load_held_out
from genk8s_trainers.engine.previews import evaluating
from genk8s_trainers.engine.setup import Training, set_up
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.scores import DURING_TRAINING, OF_EVERY_RUN, full_name
from genk8s_trainers.scoring.judge import picture_scores

_SAMPLES = 2


class UnknownScoreError(UserError):
    """The family never reports it with these settings."""


@dataclasses.dataclass(frozen=True)
class FoundScore:
    name: str
    has_unused_pictures: bool = False
    """Whether an evaluation would draw and compare images, which this score does not need."""


def find_score(task_type: type[Task[Any]], config: Config, wanted: str) -> FoundScore:
    """Ask an untrained model for its scores, the cheapest first. Nothing is stored."""
    world = World.alone(torch.device("cpu") if config.train.shard else pick_device(config.train.device))
    with tempfile.TemporaryDirectory() as empty:
        training = set_up(task_type, config, Run(empty), world)
    task, model, known = training.task, training.model, set(OF_EVERY_RUN)

    def has(names: Iterable[str], prefix: str = DURING_TRAINING) -> str | None:
        known.update(prefix + name for name in names)
        return full_name(wanted, known)

    if name := has(_of_training(training, world.device), prefix=""):
        return FoundScore(name)
    with evaluating(model):
        has_pictures = bool(config.eval.count) and (
            bool(config.eval.reference) or task.load_real_pictures() is not None
        )
        held_out = load_held_out(task) if config.eval.held_out_count else None
        if held_out and (name := has(task.measure(model, _batch_of(held_out, world.device)))):
            return FoundScore(name, has_pictures)
        if name := has(picture_scores(config.eval) * has_pictures) or has(task.score(model)):
            return FoundScore(name)
    raise UnknownScoreError(str(unknown("score", wanted, known)))


def _of_training(training: Training, device: torch.device) -> set[str]:
    """A scalar may come only after a while, as an adversarial loss does, so the last step is tried too."""
    names = set[str]()
    for step in (0, training.last_step - 1):
        training.begin_step(step, is_trial=True)
        batch = _batch_of(training.dataset, device)
        results = {phase: scalars_in(run_model(training.model, batch, phase)) for phase in training.updaters.phases}
        names |= set(over_phases(results))
    return names


def _batch_of(dataset: Dataset, device: torch.device) -> Any:
    return on_device(dataset.batch(np.arange(min(len(dataset), _SAMPLES)), np.random.default_rng(0)), device)
