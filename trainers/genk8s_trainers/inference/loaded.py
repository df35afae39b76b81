"""A run's model inside someone else's process, which is left as it was: what `genk8s.load` gives."""

import contextlib
import logging
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from genk8s_trainers.config.best import BEST, WantedStep
from genk8s_trainers.config.schema import MAX_SAMPLES, TrainConfig
from genk8s_trainers.distributed.torch_setup import configured_for_now
from genk8s_trainers.distributed.world import World, count_gpus
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family, family_of_class, find_family, find_stored_family
from genk8s_trainers.inference.load import Trained, load_trained
from genk8s_trainers.inference.samples import drawing
from genk8s_trainers.runs import Run
from genk8s_trainers.utils.environment import keeping_environment
from genk8s_trainers.utils.formatting import quoted


class LoadedRun:
    def __init__(self, trained: Trained) -> None:
        self._trained = trained
        self.model: nn.Module = trained.model
        """What `build_model` returns, in eval mode, with the averaged weights if the run has them."""
        self.config: Any = trained.task.config
        """The settings of the checkpoint. `sample` follows a change of `config.sample`."""
        self.step: int = trained.step

    def sample(self, count: int | None = None) -> dict[str, bytes]:
        """The files that `genk8s sample --count` writes, by name."""
        task = self._trained.task
        if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_SAMPLES):
            raise UserError(f"The count must be a whole number from 1 to {MAX_SAMPLES:,}, not {quoted(count)}.")
        with _as_a_guest(self.config.train, self._trained.world.device), drawing(task, self.model):
            return {name: bytes(content) for name, content in task.sample(self.model, count or task.usual_count())}

    def __repr__(self) -> str:
        return f"<{type(self.model).__name__} of {type(self._trained.task).__name__} at step {self.step}>"


def load_run(location: str, step: WantedStep, family: str | type[Task[Any]] | None) -> LoadedRun:
    if step not in (None, BEST) and not isinstance(step, int):
        raise UserError(f"The step must be a whole number, {BEST!r} or None, not {quoted(step)}.")
    device = torch.device("cuda", torch.cuda.current_device()) if count_gpus("auto") else torch.device("cpu")
    with _as_a_guest(TrainConfig(), device):
        run = Run(location)
        found, task_type = _family_of(run, family), family if isinstance(family, type) else None
        return LoadedRun(load_trained(run, step, (), World.alone(device), family=found, task_type=task_type))


def _family_of(run: Run, given: object) -> Family:
    name = run.family
    if given is None:
        try:
            return find_stored_family(name)
        except UserError as error:
            raise UserError(f"{error}\nIn Python, that is family='path/to/file.py:Name', or the Task class.") from None
    if not isinstance(given, str):
        return family_of_class(given)
    if (family := find_family(given)).name != name:
        raise UserError(f"{run.url} is a run of {name[:80]!r}, not of {family.name}. Correct `family`.")
    return family


@contextlib.contextmanager
def _as_a_guest(train: TrainConfig, device: torch.device) -> Iterator[None]:
    """Compute as a command of genk8s does, and then put back what belongs to the whole process."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(keeping_environment())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        stack.enter_context(configured_for_now(train, device))
        stack.enter_context(_keeping_transformers_logging())
        yield


@contextlib.contextmanager
def _keeping_transformers_logging() -> Iterator[None]:
    """A family that loads a pretrained encoder silences the library."""
    before = sys.modules.get("transformers.utils.logging")
    level, has_bars = (before.get_verbosity(), before.is_progress_bar_enabled()) if before else (logging.WARNING, True)
    try:
        yield
    finally:
        if library := sys.modules.get("transformers.utils.logging"):
            library.set_verbosity(level)
            if has_bars and not library.is_progress_bar_enabled():
                library.enable_progress_bar()
