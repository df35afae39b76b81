"""Models in stored runs: loading one to use it, and beginning a run from given weights."""

import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from genk8s_trainers.checkpoints.load import from_step, load_into, read_group
from genk8s_trainers.checkpoints.save import Position, Writer
from genk8s_trainers.config import Config
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import World, pick_device
from genk8s_trainers.engine.building import rebuild_model
from genk8s_trainers.engine.frozen import Frozen, saved_weights
from genk8s_trainers.engine.task import Companion, Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import Family, find_stored_family
from genk8s_trainers.inference.continuing import Progress
from genk8s_trainers.inference.sample_input import FLAGS, check_takes
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_seeded_run
from genk8s_trainers.runs.manifest import SNAPSHOTS, DataOrigin, Manifest
from genk8s_trainers.runs.settings import changed_code

log = logging.getLogger(__name__)

ON_THIS_MACHINE = ("train.device=auto", "train.exact=false", "data.allow_change=false")
"""Where and how a run trained says nothing of the machine that uses it."""


@dataclasses.dataclass
class Trained:
    task: Task[Any]
    model: nn.Module
    manifest: Manifest
    world: World
    changed_code: dict[str, str | None]
    """The family's files that differ from those that trained it, with their present digests."""
    companion_steps: list[int] = dataclasses.field(default_factory=list)
    built: dict[str, Tensor] | None = None
    """If asked for, the saved tensors that no optimiser trains, as `build_model` gave them."""

    @property
    def step(self) -> int:
        return self.manifest.step


def load_trained(
    run: Run,
    step: WantedStep = None,
    overrides: Sequence[str] = (),
    world: World | None = None,
    *,
    family: Family | None = None,
    task_type: type[Task[Any]] | None = None,
    with_built: bool = False,
) -> Trained:
    """The model of the newest whole checkpoint or of `step`, in eval mode, with averaged weights if `sample.ema`.

    A `task_type` stands in for the family's. It may have no file, so its code is not compared with the run's.
    """
    family = family or find_stored_family(run.family)

    def load(manifest: Manifest) -> Trained:
        config = family.restore(manifest.config, [*ON_THIS_MACHINE, *overrides])
        if manifest.kind == SNAPSHOTS and config.ema.decay and not config.sample.ema:
            raise UserError(f"Step {manifest.step} is a snapshot, with only averaged weights. Set sample.ema=true.")
        for name in FLAGS:
            if (given := getattr(config.sample, name)) and given != manifest.config["sample"].get(name):
                check_takes(family, name)
        if world is None:
            configure_torch(config.train)
        place = world or World.alone(pick_device(config.train.device))
        task = (task_type or family.load_task())(config, read_group(run, manifest, place, "derived"))
        model = rebuild_model(task, place.device, manifest, run.url).eval()
        weights = saved_weights(model, manifest.frozen)
        built = _untrained_copies(model, weights) if with_built else None
        load_into({"model": weights}, run, manifest, place)
        if config.sample.ema:
            load_into({"ema": weights}, run, manifest, place)
        changed = {} if task_type else _changed_code(run, family, manifest)
        return Trained(task, model, manifest, place, changed, built=built)

    return from_step(run, step, world or World.alone(pick_device("cpu")), load)


def _untrained_copies(model: nn.Module, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    trainable = {name for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    return {name: tensor.clone() for name, tensor in weights.items() if name not in trainable}


def _changed_code(run: Run, family: Family, manifest: Manifest) -> dict[str, str | None]:
    claim, now = Attempt(run.store, manifest.attempt).read(is_latest=False), family.pin_code().digests
    # A newer genk8s gives the same model, and a user's edit may not.
    names = [name for name in changed_code(claim.claim.code if claim else None, now) if name != "genk8s_trainers"]
    if names:
        log.warning("The code has changed since step %d was trained, in %s.", manifest.step, ", ".join(names))
    return {name: now.get(name) for name in names}


def add_companions(trained: Trained, family: str, runs: Sequence[Run], steps: Sequence[int] = ()) -> None:
    """Hand the task other runs to sample with, at these steps or else their newest."""
    companions, averaged = [], f"sample.ema={trained.task.config.sample.ema}"
    for run, step in itertools.zip_longest(runs, steps):
        if run.family != family:
            raise UserError(f"{run.url} is a run of {run.family}, not of {family}. Correct --with.")
        other = load_trained(run, step, [averaged], trained.world)
        trained.task.config.check_companion(other.task.config, run.url)
        companions.append(Companion(run.url, other.task, other.model))
        trained.companion_steps.append(other.step)
    if companions:
        trained.task.sample_with(companions)


def create_run(
    run: Run,
    family: str,
    config: Config,
    weights: Mapping[str, Tensor],
    derived: Mapping[str, Tensor],
    frozen: Frozen | None = None,
    progress: Progress | None = None,
) -> None:
    """Begin a run with these weights. It samples at once. Without `progress` it is at step 0, with a new optimiser."""
    step, groups = progress or Progress(0, {})
    attempt, train = begin_seeded_run(run, family, config), config.train
    writer = Writer(run, attempt.number, config, train.steps, None, DataOrigin(train.global_batch), train.seed)
    position = Position(step, step * train.global_batch, frozen, keep=True)
    writer.write_alone(position, {"model": dict(weights), **groups, "derived": dict(derived)})
    attempt.end(Cause.IMPORTED)
