"""Building all that the loop works on, afresh or from the run's newest checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from genk8s_trainers.checkpoints.load import from_newest, load_into, read_group, read_tensors
from genk8s_trainers.config import Config
from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.building import build_model, classify_frozen, rebuild_model
from genk8s_trainers.engine.datasets import Dataset, as_dataset
from genk8s_trainers.engine.ema import AveragedParts, Ema
from genk8s_trainers.engine.frozen import Frozen, check_frozen, enter_training_mode, saved_weights
from genk8s_trainers.engine.held_out import seed_loading
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.prefetch import with_order
from genk8s_trainers.engine.sampler import origin_after, planned_steps, schedule_position
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.state import State
from genk8s_trainers.engine.task import Task
from genk8s_trainers.engine.units import checked_units, recompute_in_backward
from genk8s_trainers.engine.updater import Updaters
from genk8s_trainers.engine.warm_start import read_init, start_from
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import DataOrigin, Manifest
from genk8s_trainers.runs.resuming import check_length
from genk8s_trainers.utils.formatting import some_of


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a rank trains. It has a `node` if the model is sharded."""

    device: torch.device
    node: Node | None = None

    @property
    def building_device(self) -> torch.device:
        return torch.device("cpu") if self.node else self.device


class Training:
    def __init__(
        self,
        task: Task[Any],
        dataset: Dataset,
        model: nn.Module,
        frozen: Frozen,
        origin: DataOrigin,
        build_seed: int,
        place: Place,
    ) -> None:
        """The model is on `place.building_device`."""
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError("The model has no trainable parameter. Check what build_model returns.")
        enter_training_mode(model)
        self.config: Config = task.config
        self.task, self.dataset, self.model, self.origin, self.build_seed = task, dataset, model, origin, build_seed
        self.parameter_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        self.layout = _lay_out(task, model, place)
        self.updaters, self.ema = Updaters(task, self.layout), Ema(model, self.config.ema)
        task._averaged_parts = AveragedParts(self.ema.by_parameter, place.node is not None)
        self.state = State(self.layout, self.updaters, self.ema, task.derived, frozen)
        self.restored: Manifest | None = None
        self.data_fingerprint = _fingerprint_of(dataset)
        self.total_steps = planned_steps(self.config.train, len(dataset), origin)
        self.last_step = min(self.total_steps, self.config.train.stop_at or self.total_steps)
        self._frozen = {name: parameter for name, parameter in model.named_parameters() if not parameter.requires_grad}

    def begin_step(self, step: int, is_trial: bool = False) -> None:
        seed_all(self.config.train.seed, "begin", step)
        with self.layout.beginning_step(is_trial):
            self.task.begin_step(self.model, step)
        if thawed := [name for name, parameter in self._frozen.items() if parameter.requires_grad]:
            raise UserError(
                f"{some_of(thawed)} were frozen in build_model, so no optimiser would train them now.\n"
                "Leave them trainable there, and freeze them in begin_step for as long as they should rest."
            )

    def lr_factor(self, step: int) -> float:
        factor = self.task.lr_factor(*schedule_position(self.config.train, len(self.dataset), step, self.origin))
        if factor is None or not 0 <= factor < math.inf:
            raise UserError(f"lr_factor gave {factor} at step {step}. Return a finite number from 0.")
        return float(factor)


def set_up(task_type: type[Task[Any]], config: Config, run: Run, world: World, node: Node | None = None) -> Training:
    place = Place(world.device, node)
    resume = functools.partial(_resume, task_type, config, run, world, place)
    return from_newest(run, world, resume, is_trainer=True) or _begin(task_type, config, world, place)


def set_up_unloaded(task_type: type[Task[Any]], config: Config, run: Run, place: Place) -> Training:
    """What `set_up` would build, without the weights. They will come from a rank that is training."""
    world = place.node.devices if place.node else World.alone(place.device)
    rebuild = functools.partial(_rebuild, task_type, config, run, world, place)
    training = from_newest(run, world, rebuild) or _begin(task_type, config, world, place)
    training.state.discard()
    return training


def load_dataset(task: Task[Any]) -> Dataset:
    seed_loading(task)
    dataset = as_dataset(task.load_data(), task.collate, "load_data")
    if not len(dataset):
        raise UserError("The training set is empty. Check data.path.")
    return dataset


def origin_for(run: Run, config: Config, dataset: Dataset, saved: Manifest) -> DataOrigin:
    """Where training goes on in these data. Raises `UserError` if they are others, or leave no step to train."""
    if saved.data_fingerprint not in (None, _fingerprint_of(dataset)) and not config.data.allow_change:
        raise UserError(
            f"The data are not those that {run.url} has trained on.\n"
            "Point data.path at the same data, or go on with these by adding data.allow_change=true."
        )
    # An import may be past step 0, but it has seen no data here, so its order is still open.
    is_imported = saved.data_fingerprint is None and saved.origin.set_size is None
    origin = origin_after(saved.origin, saved.step, config.train, len(dataset))
    origin = with_order(origin, dataset, 0 if is_imported else saved.step)
    if config.train.epochs:
        check_length(run, config, saved, planned_steps(config.train, len(dataset), origin))
    return origin


def restore_optimizers(updaters: Updaters, layout: Layout, run: Run, saved: Manifest, world: World) -> None:
    """Restore the state of a task's own optimisers."""
    stored = read_tensors(run, saved, world, ["optimizer"])
    tensors = {
        name: as_optimizer_state(layout.own_part(group, name, tensor), world.device) for group, name, tensor in stored
    }
    # Imported weights begin at step 0 with a new optimiser.
    if tensors or saved.step:
        updaters.restore(tensors, f"the checkpoint of step {saved.step}")


def as_optimizer_state(tensor: Tensor, device: torch.device) -> Tensor:
    # Torch decides where a single number, such as a count of steps, belongs.
    return tensor.to(device if tensor.ndim else "cpu", copy=True)


def _rebuild(
    task_type: type[Task[Any]], config: Config, run: Run, world: World, place: Place, saved: Manifest
) -> Training:
    task = task_type(config, read_group(run, saved, world, "derived"))
    dataset = load_dataset(task)
    origin = origin_for(run, config, dataset, saved)
    model = rebuild_model(task, place.building_device, saved, run.url)
    frozen = world.from_rank_0(lambda: classify_frozen(task, model, saved.build_seed, saved.frozen))
    # Only a checkpoint of format 1, or one from before a part was added, lacks any of these.
    in_checkpoint = saved_weights(model, saved.frozen)
    world.share(tensor for name, tensor in saved_weights(model, frozen).items() if name not in in_checkpoint)
    training = Training(task, dataset, model, frozen, origin, saved.build_seed, place)
    training.state.step, training.state.samples = saved.step, saved.samples
    return training


def _resume(
    task_type: type[Task[Any]], config: Config, run: Run, world: World, place: Place, saved: Manifest
) -> Training:
    training = _rebuild(task_type, config, run, world, place, saved)
    state, in_checkpoint = training.state, saved_weights(training.model, saved.frozen)
    targets = state.groups | {"model": {name: state.groups["model"][name] for name in in_checkpoint}}
    del targets["derived"]
    if training.updaters.are_the_tasks_own:
        del targets["optimizer"]
        restore_optimizers(training.updaters, training.layout, run, saved, world)
    loaded = load_into(targets, run, saved, world, training.layout.own_part)
    state.reset_buffers()
    if "ema" not in loaded:
        training.ema.restart()
    training.restored = saved
    return training


def _begin(task_type: type[Task[Any]], config: Config, world: World, place: Place) -> Training:
    seed_all(config.train.seed, "derive")
    own: Mapping[str, Tensor] = task_type.derive(config) if world.rank == 0 else {}
    # Rank 0 also reads the tensors back from their stored form, so that a fresh start and a resume see identical ones.
    content = world.broadcast(safetensors.torch.save({name: t.contiguous().clone() for name, t in own.items()}))
    task = task_type(config, dict(sorted(safetensors.torch.load(content).items())))
    dataset = load_dataset(task)
    init = read_init(config) if world.rank == 0 else None
    # Fine-tuning builds with the source run's seed. So random values that the source did not store come out the same.
    seed = world.from_rank_0(lambda: config.train.seed if init is None or init.build_seed is None else init.build_seed)
    model = build_model(task, place.building_device, seed)
    if init:
        start_from(init, task, model)
    frozen = world.from_rank_0(lambda: classify_frozen(task, model, seed))
    if world.rank > 0:
        check_frozen(model, frozen, "rank 0")
    # The family may have drawn its first weights from a generator of its own.
    world.share(saved_weights(model, frozen).values())
    origin = with_order(DataOrigin(config.train.global_batch, len(dataset)), dataset, step=0)
    return Training(task, dataset, model, frozen, origin, seed, place)


def _lay_out(task: Task[Any], model: nn.Module, place: Place) -> Layout:
    train = task.config.train
    units = checked_units(task.units(model), model) if place.node or train.checkpoint_activations else []
    if train.checkpoint_activations:
        recompute_in_backward(units, model)
    if place.node is None:
        return Layout(model)
    # FSDP takes a second to import.
    from genk8s_trainers.engine.sharding.layout import ShardedLayout

    return ShardedLayout(model, units, place.node, place.device, train.exact)


def _fingerprint_of(dataset: Dataset) -> str:
    return getattr(dataset, "fingerprint", None) or f"{len(dataset)} samples"
