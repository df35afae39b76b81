"""The gradient of one global batch, summed over micro-batches and ranks: as floats, or exactly."""

import collections
import contextlib
import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.sampler import MicroBatch, micro_batches_of
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.task import Batch
from genk8s_trainers.engine.wait_timer import WaitTimer
from genk8s_trainers.errors import UserError
from genk8s_trainers.monitoring.phase_clock import Clock

FIXED_POINT = 2.0**40

Scalars = dict[str, Tensor]


def forward(model: nn.Module, batch: Batch, precision: str, device: torch.device) -> Scalars:
    """The batch's mean loss, and the family's other scalars."""
    with autocast(device, precision):
        result = model(**batch)
    scalars = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in scalars or not all(isinstance(value, Tensor) and value.ndim == 0 for value in scalars.values()):
        raise UserError("The model must return its mean loss as a scalar tensor, or a dictionary of such with `loss`.")
    return scalars


def compiled(module: nn.Module, backend: str = "inductor") -> Any:
    """Compile the model, as one whole graph if it takes gradients in `forward`.

    Under DDP, torch otherwise cuts the graph at each bucket of gradients, and that fails inside `torch.func.grad`.
    """
    function = torch.compile(module, backend=backend)
    is_whole = any(getattr(part, "differentiates_in_forward", False) for part in module.modules())
    return torch._dynamo.config.patch(optimize_ddp=False)(function) if is_whole else function


class Gradients(ABC):
    def __init__(self, model: nn.Module, train: TrainConfig, world: World, clock: Clock) -> None:
        self.micro_batches = micro_batches_of(train, world.rank, world.size)
        self._train, self._world, self._clock = train, world, clock
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._module = self._wrap(model)
        self._forward: Any = compiled(self._module) if train.compile else self._module
        self.waits = WaitTimer(world.device, clock)

    def compute(self, step: int, batches: list[Batch], loss_scale: Tensor | None) -> Scalars:
        """Leave the unscaled gradient of the whole batch in `.grad`. Returns this rank's share of each scalar."""
        shares: Scalars = collections.defaultdict(lambda: torch.zeros((), device=self._world.device))
        for parameter in self._parameters:
            parameter.grad = None
        for part, batch in zip(self.micro_batches, batches, strict=True):
            self._clock.touch()
            seed_all(self._train.seed, "step", step, part.start)
            weight = part.size / self._train.global_batch
            with self._around(part):
                scalars = forward(self._forward, batch, self._train.precision, self._world.device)
                loss = scalars["loss"].float() * weight
                (loss if loss_scale is None else loss * loss_scale).backward()
            self._collect(loss_scale)
            for name, value in scalars.items():
                shares[name].add_(value.detach(), alpha=weight)
        self._finish(loss_scale)
        return shares

    def _wrap(self, model: nn.Module) -> nn.Module:
        return model

    def _around(self, part: MicroBatch) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    @abstractmethod
    def _collect(self, loss_scale: Tensor | None) -> None:
        """Called after each micro-batch's backward pass."""

    @abstractmethod
    def _finish(self, loss_scale: Tensor | None) -> None:
        """Called after the last micro-batch."""


class FloatGradients(Gradients):
    """Autograd accumulates, and DDP reduces once, during the last micro-batch's backward pass."""

    def _wrap(self, model: nn.Module) -> nn.Module:
        if self._world.size == 1:
            return model
        # torch itself advises keeping this argument where buffers must not be synced at all.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated", FutureWarning)
        # torch 2.13 renamed this switch.
        is_renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {"forward_sync_buffers" if is_renamed else "broadcast_buffers": False}
        wrapped = DistributedDataParallel(model, init_sync=False, gradient_as_bucket_view=True, **no_buffers)
        wrapped.register_comm_hook(None, self._sum_bucket)
        return wrapped

    def _sum_bucket(self, _: object, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        """Micro-batches are already weighted by their share of the batch, so the buckets are summed, not averaged."""
        if bucket.is_last():
            self.waits.begin()
        work: Any = dist.all_reduce(bucket.buffer(), async_op=True)
        summed: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
        return summed

    def _around(self, part: MicroBatch) -> contextlib.AbstractContextManager[Any]:
        if isinstance(self._module, DistributedDataParallel) and part != self.micro_batches[-1]:
            return self._module.no_sync()
        return contextlib.nullcontext()

    def _collect(self, loss_scale: Tensor | None) -> None:
        pass

    def _finish(self, loss_scale: Tensor | None) -> None:
        self.waits.end()
        if loss_scale is not None:
            torch._foreach_div_([p.grad for p in self._parameters if p.grad is not None], loss_scale)


class ExactGradients(Gradients):
    """Each micro-batch's gradient is rounded to a multiple of 2^-40 and summed as integers, which is associative."""

    def __init__(self, model: nn.Module, train: TrainConfig, world: World, clock: Clock) -> None:
        super().__init__(model, train, world, clock)
        self._sizes = [parameter.numel() for parameter in self._parameters]
        # The last element counts the micro-batches that were not finite, or so large that the sum might overflow.
        self._total = torch.zeros(sum(self._sizes) + 1, dtype=torch.int64, device=world.device)
        self._largest = 2.0**62 / -(-train.global_batch // train.micro_batch)

    def _collect(self, loss_scale: Tensor | None) -> None:
        pieces = []
        for parameter in self._parameters:
            pieces.append((torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).reshape(-1))
            parameter.grad = None
        scaled = torch.cat(pieces).float().mul_(FIXED_POINT if loss_scale is None else FIXED_POINT / loss_scale)
        self._total[-1] += ~(scaled.abs().max() < self._largest)
        self._total[:-1] += scaled.round_().long()

    def _finish(self, loss_scale: Tensor | None) -> None:
        if self._world.size > 1:
            self.waits.begin()
            dist.all_reduce(self._total)
            self.waits.end()
        gradient = self._total[:-1].float().mul_(torch.where(self._total[-1] > 0, torch.nan, 1 / FIXED_POINT))
        self._total.zero_()
        for parameter, piece in zip(self._parameters, gradient.split(self._sizes), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))
