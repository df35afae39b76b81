"""The checks of a resume that need the family's code. They run before the attempt is claimed, and write nothing."""

import torch

from genk8s_trainers.checkpoints.load import check_fit, from_newest, read_group
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.building import rebuild_model
from genk8s_trainers.engine.frozen import saved_weights
from genk8s_trainers.engine.setup import load_dataset, origin_for
from genk8s_trainers.engine.updater import Updater
from genk8s_trainers.family import Family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.settings import changed_code, changes_between, stages


def preflight(family: Family, config: Config, run: Run, code: dict[str, str] | None) -> None:
    """Raise `UserError` if the data or the model do not fit the run. What cannot have changed is left to the worker."""
    newest = run.checkpoints.newest()
    if newest is None:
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
            optimizer = Updater(model, task.decays, config).tensors()
            check_fit({"model": saved_weights(model, manifest.frozen), "optimizer": optimizer}, run, manifest)

    if is_changed or config.data.path:
        from_newest(run, world, check)
