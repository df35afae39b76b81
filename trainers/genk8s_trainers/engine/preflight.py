"""The checks that need the family's code. They run before the attempt is claimed, and write nothing."""

import inspect
from typing import Any

import torch

from genk8s_trainers.checkpoints.load import check_fit, from_newest, read_group
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.building import build_model, rebuild_model
from genk8s_trainers.engine.frozen import saved_weights
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.setup import load_dataset, origin_for, restore_optimizers
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.updater import Updaters
from genk8s_trainers.family import Family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.settings import changed_code, changes_between, stages


def preflight(family: Family, config: Config, run: Run, code: dict[str, str] | None) -> None:
    """Raise `UserError` if the data or the model do not fit the run. What cannot have changed is left to the worker."""
    newest = run.checkpoints.newest()
    if newest is None:
        check_new_task(family.load_task(), config)
        return
    trained = stages(run.attempts(), newest)[-1]
    changes = [change for change in changes_between(trained.settings, config) if change.affects_training]
    is_changed = bool(changes or changed_code(trained.code, code))
    world = World.alone(torch.device("cpu"))

    def check(manifest: Manifest) -> None:
        task = family.load_task()(config, read_group(run, manifest, world, "derived"))
        origin_for(run, config, load_dataset(task), manifest)
        if is_changed:
            model = rebuild_model(task, world.device, manifest, run.url)
            updaters = Updaters(task, Layout(model))
            check_fit({"model": saved_weights(model, manifest.frozen)}, run, manifest)
            if updaters.are_the_tasks_own:
                restore_optimizers(updaters, Layout(model), run, manifest, world)
            else:
                check_fit({"optimizer": updaters.tensors()}, run, manifest)

    if is_changed or config.data.path:
        from_newest(run, world, check)


def check_new_task(task_type: type[Task[Any]], config: Config) -> None:
    """Raise `UserError` if a user's task gives a data set or optimisers that cannot be used.

    Deriving and preparing may take long, so a task that does either is left to the workers.
    """
    is_built_in = task_type.__module__.startswith(f"{__name__.partition('.')[0]}.")
    if is_built_in or vars(Task)["derive"] is not inspect.getattr_static(task_type, "derive"):
        return
    task = task_type(config, {})
    if task_type.preparer(config) is None:
        load_dataset(task)
        if (task_type.build_optimizer, task_type.phase_parameters) != (Task.build_optimizer, Task.phase_parameters):
            Updaters(task, Layout(build_model(task, torch.device("cpu"), config.train.seed)))
