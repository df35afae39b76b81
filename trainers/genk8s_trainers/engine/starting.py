"""First weights that come from elsewhere: fine-tuning, and warm starts."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from genk8s_trainers.checkpoints.reading import check_shapes
from genk8s_trainers.config import Config
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import advice_on
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.run import changed_fixed_keys
from genk8s_trainers.weights import read_weights

log = logging.getLogger(__name__)


def start_from_init(task: Task[Any], wanted: Mapping[str, Tensor]) -> None:
    """Overwrite a new model's tensors with those of `init.path`, if the config has one."""
    config = task.config
    if "init.path" not in config.starting_inputs():
        return
    if config.init.path is None:
        raise UserError(f"This preset needs init.path. {advice_on(config, 'init.path') or 'Add init.path=PATH.'}")
    weights = read_weights(config.init.path, config.init.step)
    is_run = weights.step is not None
    copy_weights(weights.content if is_run else task.import_weights(weights), wanted, weights.source)
    log.info("Beginning from %s%s.", weights.source, f" at step {weights.step}" if is_run else "")
    # The optimiser begins anew, so it may be any.
    if changed := changed_fixed_keys({**weights.settings, "optim.name": config.optim.name}, config):
        log.warning("Those weights were trained with other settings: %s.", ", ".join(changed))
    if others := [name for name, ours in task.derived.items() if not ours.equal(weights.derived.get(name, ours))]:
        log.warning(
            "Those weights came with another %s, and this run uses that of its own data. "
            "Classes, columns or codes may now mean something else to them.",
            " and ".join(map(repr, others)),
        )


def warn_of_unused_init(config: Config, resumed: Manifest) -> None:
    stored = resumed.config.get("init", {})
    if config.init.path and (config.init.path, config.init.step) != (stored.get("path"), stored.get("step")):
        log.warning("init.path is not read, as the run is at step %d. To begin from it, change --out.", resumed.step)


def copy_weights(tensors: Mapping[str, Tensor], wanted: Mapping[str, Tensor], source: str) -> None:
    """All of them, and only if they fit exactly and are finite."""
    check_shapes({name: tuple(tensor.shape) for name, tensor in tensors.items()}, wanted, source)
    for name, tensor in wanted.items():
        if not tensor.copy_(tensors[name]).isfinite().all():
            raise UserError(f"{name} of {source} is not finite. Take a checkpoint from before it diverged.")
