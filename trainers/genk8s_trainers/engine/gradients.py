"""The gradient of one global batch, summed over micro-batches and ranks: as floats, or exactly."""

import collections
import contextlib
import functools
import inspect
import itertools
import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import Scalars, run_model, scalars_in
from genk8s_trainers.engine.buffers import Buffers
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.sampler import MicroBatch, micro_batches_of
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.wait_timer import WaitTimer
from genk8s_trainers.errors import UserError
from genk8s_trainers.monitoring.phase_clock import Clock

FIXED_POINT = 2.0**40

Phases = Mapping[str | None, Sequence[nn.Parameter]]
"""The parameters that each phase trains. A task without phases has the one phase None."""


def forward(model: nn.Module, batch: Any, precision: str, device: torch.device, phase: str | None = None) -> Scalars:
    """The batch's mean loss, and the family's other scalars."""
    try:
        with autocast(device, precision):
            return scalars_in(run_model(model, batch, phase))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "A micro-batch has only one sample, and BatchNorm cannot train on that.\n"
            "Raise train.global_batch or train.micro_batch, or use fewer processes."
        ) from None


def compiled(module: nn.Module, backend: str = "inductor") -> Any:
    """Compile the model, as one whole graph if it takes gradients in `forward`.

    Under DDP, torch otherwise cuts the graph at each bucket of gradients, and that fails inside `torch.func.grad`.
    """
    function = torch.compile(module, backend=backend)
    is_whole = any(getattr(part, "differentiates_in_forward", False) for part in module.modules())
    return torch._dynamo.config.patch(optimize_ddp=False)(function) if is_whole else function


@contextlib.contextmanager
def _requiring_grad(parameters: Sequence[nn.Parameter], requires_grad: bool) -> Iterator[None]:
    switched = [parameter for parameter in parameters if parameter.requires_grad != requires_grad]
    for parameter in switched:
        parameter.requires_grad_(requires_grad)
    try:
        yield
    finally:
        for parameter in switched:
            parameter.requires_grad_(not requires_grad)


class Gradients(ABC):
    def __init__(
        self, model: nn.Module, train: TrainConfig, world: World, clock: Clock, phases: Phases | None = None
    ) -> None:
        self.micro_batches = micro_batches_of(train, world.rank, world.size)
        self.waits = WaitTimer(world.device, clock)
        self._model, self._train, self._world, self._clock = model, train, world, clock
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._phases = phases or {None: trainable}
        self._resting = {phase: list(set(trainable) - set(own)) for phase, own in self._phases.items()}
        self._buffers = Buffers(model, world)
        self._losses: list[Tensor] = []
        self._modules = {}
        for phase in self._phases:
            with self.training_only(phase):
                self._modules[phase] = self._wrap(model)
        self._forward = {phase: compiled(m) if train.compile else m for phase, m in self._modules.items()}

    def training_only(self, phase: str | None) -> contextlib.AbstractContextManager[None]:
        """Freeze the parameters of the other phases, so that no time goes into their gradients."""
        return _requiring_grad(self._resting[phase], False)

    def compute(self, step: int, batches: list[Any], loss_scale: Tensor | None, phase: str | None = None) -> Scalars:
        """Leave the unscaled gradient of the whole batch in `.grad`. Returns this rank's share of each scalar.

        As in plain PyTorch, `.grad` is None for a parameter that no sample has used, so optimisers leave it alone.
        """
        shares: Scalars = collections.defaultdict(lambda: torch.zeros((), device=self._world.device))
        parameters, self._losses = self._phases[phase], []
        for parameter in parameters:
            parameter.grad = None
        with self.training_only(phase):
            for part, batch in zip(self.micro_batches, batches, strict=True):
                self._clock.touch()
                seed_all(self._train.seed, "step", step, part.start, *([] if phase is None else [phase]))
                weight = part.size / self._train.global_batch
                with self._around(part, phase, loss_scale):
                    scalars = forward(self._forward[phase], batch, self._train.precision, self._world.device, phase)
                    loss = scalars["loss"].float() * weight
                    if loss.requires_grad:
                        (loss if loss_scale is None else loss * loss_scale).backward()
                self._losses.append(loss.detach())
                for name, value in scalars.items():
                    shares[name].add_(value.detach(), alpha=weight)
            used_here = self._reduce(parameters, loss_scale)
        used_anywhere = self._world.start_any(*used_here)
        # A rank that has used every parameter knows the answer already.
        if not all(used_here):
            for parameter, is_used in zip(parameters, used_anywhere(), strict=True):
                if not is_used:
                    parameter.grad = None
        self.waits.end()
        return shares

    def total_loss(self) -> float:
        """The loss of the last `compute` over all ranks. Its rounding does not depend on their number."""
        return math.fsum(itertools.chain(*self._world.gather([float(loss) for loss in self._losses])))

    def _wrap(self, model: nn.Module) -> nn.Module:
        return model

    @abstractmethod
    def _around(
        self, part: MicroBatch, phase: str | None, loss_scale: Tensor | None
    ) -> contextlib.AbstractContextManager[Any]:
        """Encloses each micro-batch's forward and backward pass."""

    @abstractmethod
    def _reduce(self, parameters: Sequence[nn.Parameter], loss_scale: Tensor | None) -> list[bool]:
        """Finish the sum over the ranks, and say which of the parameters this rank has used."""


class FloatGradients(Gradients):
    """Autograd accumulates, and DDP reduces once, during the last micro-batch's backward pass."""

    def __init__(
        self, model: nn.Module, train: TrainConfig, world: World, clock: Clock, phases: Phases | None = None
    ) -> None:
        super().__init__(model, train, world, clock, phases)
        self._reached: set[nn.Parameter] = set()
        for parameter in set(itertools.chain(*self._phases.values())) if world.size > 1 else ():
            # DDP listens at the same node of the graph, and keeps that node alive.
            node = torch.autograd.graph.get_gradient_edge(parameter).node
            node.register_hook(functools.partial(self._note_reached, parameter))

    def _note_reached(self, parameter: nn.Parameter, *_: object) -> None:
        self._reached.add(parameter)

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

    def _around(
        self, part: MicroBatch, phase: str | None, loss_scale: Tensor | None
    ) -> contextlib.AbstractContextManager[Any]:
        self._reached.clear()
        if isinstance(module := self._modules[phase], DistributedDataParallel) and part != self.micro_batches[-1]:
            return module.no_sync()
        return contextlib.nullcontext()

    def _reduce(self, parameters: Sequence[nn.Parameter], loss_scale: Tensor | None) -> list[bool]:
        used = [parameter.grad is not None for parameter in parameters]
        if self._world.size > 1 and (missed := [p for p in parameters if p not in self._reached]):
            # DDP is still waiting for these, so they get a gradient of zero. Its own option for this,
            # `find_unused_parameters`, would search the graph at every step of every model.
            with _requiring_grad(missed, True):
                torch.autograd.backward(missed, [torch.zeros_like(parameter) for parameter in missed])
        self._buffers.share(sum(part.size for part in self.micro_batches) / self._train.global_batch)
        if loss_scale is not None and (gradients := [p.grad for p in parameters if p.grad is not None]):
            torch._foreach_div_(gradients, loss_scale)
        return used


class ExactGradients(Gradients):
    """Each micro-batch's gradient is rounded to a multiple of 2^-40 and summed as integers, which is associative.

    Every micro-batch starts from the same buffers, and only what the first of the step does to them is kept. So they
    too are the same however the micro-batches are dealt out.
    """

    def __init__(
        self, model: nn.Module, train: TrainConfig, world: World, clock: Clock, phases: Phases | None = None
    ) -> None:
        super().__init__(model, train, world, clock, phases)
        most = max(sum(parameter.numel() for parameter in own) for own in self._phases.values())
        # The first element counts the micro-batches that were not finite, or so large that the sum might overflow.
        self._total = torch.zeros(1 + most, dtype=torch.int64, device=world.device)
        self._largest = 2.0**62 / -(-train.global_batch // train.micro_batch)
        self._used: set[nn.Parameter] = set()
        self._kept_buffers: list[Tensor] = []

    @contextlib.contextmanager
    def _around(self, part: MicroBatch, phase: str | None, loss_scale: Tensor | None) -> Iterator[None]:
        before = self._buffers.copy()
        yield
        if part == self.micro_batches[0]:
            self._kept_buffers = self._buffers.copy()
        self._buffers.restore(before)
        pieces = []
        for parameter in self._phases[phase]:
            if parameter.grad is not None:
                self._used.add(parameter)
            pieces.append((torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).reshape(-1))
            parameter.grad = None
        scaled = torch.cat(pieces).float().mul_(FIXED_POINT if loss_scale is None else FIXED_POINT / loss_scale)
        self._total[0] += ~(scaled.abs().max() < self._largest)
        self._total[1 : 1 + len(scaled)] += scaled.round_().long()

    def _reduce(self, parameters: Sequence[nn.Parameter], loss_scale: Tensor | None) -> list[bool]:
        sizes = [parameter.numel() for parameter in parameters]
        total = self._total[: 1 + sum(sizes)]
        if self._world.size > 1:
            self.waits.begin()
            dist.all_reduce(total)
        self._buffers.restore(self._kept_buffers)
        self._buffers.share(None)
        gradient = total[1:].float().mul_(torch.where(total[0] > 0, torch.nan, 1 / FIXED_POINT))
        total.zero_()
        for parameter, piece in zip(parameters, gradient.split(sizes), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(piece.view(parameter.shape))
        used, self._used = self._used, set()
        return [parameter in used for parameter in parameters]
