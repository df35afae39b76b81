"""Building all that the loop works on, afresh or from the run's newest checkpoint."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor, nn

from genk8s_trainers.checkpoints.reading import from_newest, load_into, read_group
from genk8s_trainers.config import Config
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.flops import FlopCounter
from genk8s_trainers.engine.gradients import forward
from genk8s_trainers.engine.order import planned_steps
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.starting import start_from_init, warn_of_unused_init
from genk8s_trainers.engine.state import State
from genk8s_trainers.engine.task import Batch, Dataset, Task
from genk8s_trainers.engine.updater import Updater
from genk8s_trainers.engine.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Manifest


@dataclasses.dataclass
class Training:
    config: Config
    task: Task[Any]
    dataset: Dataset
    model: nn.Module
    updater: Updater
    ema: Ema
    state: State
    restored: Manifest | None = None

    @property
    def total_steps(self) -> int:
        return planned_steps(self.config.train, len(self.dataset))

    @property
    def last_step(self) -> int:
        return min(self.total_steps, self.config.train.stop_at or self.total_steps)

    @property
    def data_fingerprint(self) -> str:
        return getattr(self.dataset, "fingerprint", None) or f"{len(self.dataset)} samples"


def set_up(task_type: type[Task[Any]], config: Config, run: Run, world: World) -> Training:
    def resume(manifest: Manifest) -> Training:
        training = _build(task_type(config, read_group(run, manifest, world, "derived")), world)
        if manifest.data_fingerprint not in (None, training.data_fingerprint) and not config.data.allow_change:
            raise UserError(
                f"The data are not those that {run.url} has trained on.\n"
                "Point data.path at the same data, or go on with these by adding data.allow_change=true."
            )
        state = training.state
        if "ema" not in load_into(state.groups | {"derived": {}}, run, manifest, world):
            training.ema.restart()
        if world.rank == 0:
            warn_of_unused_init(config, manifest)
        state.reset_buffers()
        state.step, state.samples, training.restored = manifest.step, manifest.samples, manifest
        return training

    return from_newest(run, world, resume, leave_notes=True) or _begin(task_type, config, world)


def build_model(task: Task[Any], device: torch.device) -> nn.Module:
    seed_all(task.config.train.seed, "model")
    model = task.build_model().to(device)
    if task.config.train.channels_last:
        # A convolution's output takes its weight's layout, so the pictures follow.
        nn.utils.convert_conv2d_weight_memory_format(model, torch.channels_last)
    return model


def _begin(task_type: type[Task[Any]], config: Config, world: World) -> Training:
    seed_all(config.train.seed, "derive")
    own: Mapping[str, Tensor] = task_type.derive(config) if world.rank == 0 else {}
    # Through the stored form on rank 0 too, so that a fresh start and a resume see the very same tensors.
    content = world.broadcast(safetensors.torch.save({name: t.contiguous().clone() for name, t in own.items()}))
    training = _build(task_type(config, dict(sorted(safetensors.torch.load(content).items()))), world)
    if world.rank == 0:
        start_from_init(training.task, training.state.groups["model"])
    if world.size > 1:
        # Also in case the family drew its first weights from a generator of its own.
        for tensor in training.state.groups["model"].values():
            shared = tensor.contiguous()
            dist.broadcast(shared, 0)
            tensor.copy_(shared)
    training.state.reset_buffers()
    training.ema.restart()
    return training


def _build(task: Task[Any], world: World) -> Training:
    config = task.config
    seed_all(config.train.seed, "load")
    dataset = task.load_data()
    if not len(dataset):
        raise UserError("The training set is empty. Check data.path.")
    model = build_model(task, world.device).train()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError("The model has no trainable parameter. Check what build_model returns.")
    updater, ema = Updater(model, task.decays, config), Ema(model, config.ema)
    return Training(config, task, dataset, model, updater, ema, State(model, updater, ema, task.derived))


def rehearse(training: Training, batch: Batch, device: torch.device) -> int:
    """Count the FLOPs of one slice, and refuse a model that would fail later in a less telling way."""
    model = training.model
    counter = FlopCounter()
    try:
        with counter:
            forward(model, batch, training.config.train.precision, device)["loss"].backward()
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        raise UserError(
            f"Exact mode needs deterministic kernels, and {str(error).split()[0]} has none. Set train.exact=false."
        ) from None
    if unused := [name for name, value in model.named_parameters() if value.requires_grad and value.grad is None]:
        raise UserError(
            f"{len(unused)} parameters get no gradient, such as {', '.join(unused[:5])}. Use them, or freeze them."
        )
    return counter.flops
