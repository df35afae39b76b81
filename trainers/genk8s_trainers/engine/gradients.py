"""The gradient of one global batch: this rank's passes, and the wait for the sum over all ranks."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.transport import Pending
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import Scalars, run_model, scalars_in
from genk8s_trainers.engine.buffers import Buffers, refuse_own_collectives
from genk8s_trainers.engine.compiling import compiled_for_job
from genk8s_trainers.engine.precision import autocast
from genk8s_trainers.engine.reducers import ExactReducer, FloatReducer, Reducer
from genk8s_trainers.engine.replicas import Replicas
from genk8s_trainers.engine.sampler import MicroBatch
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.errors import UserError
from genk8s_trainers.monitoring.phase_clock import Clock, Phase

Phases = Mapping[str | None, Sequence[nn.Parameter]]
"""The parameters that each phase trains. A task without phases has the one phase None."""
Pass = Callable[[bool], None]
"""The forward and backward pass of a micro-batch. It is told whether it counts."""


def forward(
    model: Callable[..., Any],
    batch: Any,
    precision: str,
    device: torch.device,
    phase: str | None = None,
    may_cache: bool = True,
) -> Scalars:
    """The batch's mean loss, and the family's other scalars."""
    try:
        with autocast(device, precision, may_cache=may_cache):
            return scalars_in(run_model(model, batch, phase))
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise UserError(
            "A micro-batch has only one sample, and BatchNorm cannot train on that.\n"
            "Raise train.global_batch or train.micro_batch, or use fewer processes."
        ) from None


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


@dataclasses.dataclass(frozen=True)
class Share:
    """A rank's part in the steps of one attempt."""

    world: World
    clock: Clock
    micro_batches: list[MicroBatch]
    replicas: Replicas | None = None
    """If given, their weights are compared before each update."""

    @property
    def samples(self) -> int:
        return sum(part.size for part in self.micro_batches)


class Gradients:
    """It outlives a group, and so does its compiled code."""

    _exact_reducer: type[ExactReducer] = ExactReducer

    def __init__(
        self, model: nn.Module, train: TrainConfig, phases: Phases | None = None, world_sizes: Sequence[int] = (1,)
    ) -> None:
        if max(world_sizes) > 1:
            refuse_own_collectives(model)
        self._train, self._buffers = train, Buffers(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        phases = phases or {None: trainable}
        self._resting = {phase: list(set(trainable) - set(own)) for phase, own in phases.items()}
        passes = -(-train.global_batch // train.micro_batch)
        self._reducers: dict[str | None, Reducer] = {
            phase: self._exact_reducer(own, passes) if train.exact else FloatReducer(own, train.reduce_dtype == "bf16")
            for phase, own in phases.items()
        }
        self._losses: list[Tensor] = []
        self._model = model
        if train.compile:
            self._compile(world_sizes)

    @contextlib.contextmanager
    def trying(self, phase: str | None) -> Iterator[None]:
        """Encloses a pass of this phase whose gradients are not summed."""
        with _requiring_grad(self._resting[phase], False), self._reducers[phase].listening(is_trial=True):
            yield

    def compute(
        self,
        share: Share,
        step: int,
        batches: list[Any],
        loss_scale: Tensor | None,
        phase: str | None = None,
        flags: Callable[[], Sequence[bool]] = tuple,
    ) -> tuple[Scalars, list[bool]]:
        """Leave the unscaled gradient of the whole batch in `.grad`.

        Returns this rank's share of each scalar, and for each of `flags` whether any rank raised it.
        """
        world, reducer, is_exact = share.world, self._reducers[phase], self._train.exact
        shares: Scalars = collections.defaultdict(lambda: torch.zeros((), device=world.device))
        # In exact mode every micro-batch starts from the same buffers, and only what the first of the step does to
        # them is kept. So they too are the same however the micro-batches are dealt out.
        first_buffers, kept_buffers, self._losses = self._buffers.copy() if is_exact else [], list[Tensor](), []

        def one_pass(part: MicroBatch, batch: Any, counts: bool) -> None:
            share.clock.touch()
            seed_all(self._train.seed, "step", step, part.start, *([] if phase is None else [phase]))
            weight, before = part.size / self._train.global_batch * counts, None if counts else self._buffers.copy()
            scalars = self._forward(batch, world.device, phase)
            loss = scalars["loss"].float() * weight
            if loss.requires_grad:
                (loss if loss_scale is None else loss * loss_scale).backward()
            if before is not None:
                self._buffers.restore(before)
                return
            self._losses.append(loss.detach())
            for name, value in scalars.items():
                shares[name].add_(value.detach(), alpha=weight)
            if is_exact:
                kept_buffers[:] = kept_buffers or self._buffers.copy()
                self._buffers.restore(kept_buffers if part == share.micro_batches[-1] else first_buffers)

        reducer.begin(world.replicas, loss_scale, share.replicas)
        passes: list[Pass] = [
            functools.partial(one_pass, *each) for each in zip(share.micro_batches, batches, strict=True)
        ]
        # The parameters of the other phases are frozen, so that no time goes into their gradients.
        with _requiring_grad(self._resting[phase], False):
            own_flags, reductions = self._sum_passes(share, passes, reducer, flags)
        if world.size > 1:
            with self._buffers.sharing(world, None if is_exact else share.samples / self._train.global_batch) as more:
                _gate(share, [*reductions, *more])
        if share.replicas and reducer.checksums is not None:
            share.replicas.judge(reducer.checksums)
        self._before_update(share)
        return shares, reducer.finish(own_flags)

    def total_loss(self, world: World) -> float:
        """The loss of the last `compute` over all ranks. Its rounding does not depend on their number."""
        return math.fsum(itertools.chain(*world.gather([float(loss) for loss in self._losses])))

    def forward_eagerly(self, batch: Any, device: torch.device, phase: str | None) -> Scalars:
        return forward(self._model, batch, self._train.precision, device, phase)

    def _compile(self, world_sizes: Sequence[int]) -> None:
        self._compiled = compiled_for_job(self._model, self._train, world_sizes)

    def _forward(self, batch: Any, device: torch.device, phase: str | None) -> Scalars:
        model = self._compiled if self._train.compile else self._model
        return forward(model, batch, self._train.precision, device, phase)

    def _sum_passes(
        self, share: Share, passes: list[Pass], reducer: Reducer, flags: Callable[[], Sequence[bool]]
    ) -> tuple[Sequence[bool], list[Pending]]:
        """Returns the flags that were sent, and the reductions that are under way."""
        share.world.check()
        for one_pass in passes:
            with reducer.listening(is_last=one_pass is passes[-1]):
                one_pass(True)
            share.world.check()
            reductions = reducer.take_rest(own_flags := flags())
        return own_flags, reductions

    def _before_update(self, share: Share) -> None:
        """The last moment at which a step may break off."""


def _gate(share: Share, reductions: list[Pending]) -> None:
    """Return only when the reductions have finished, so that no update is ever queued behind one.

    An aborted reduction ends with finite garbage, which no guard would catch. The device's own work is awaited first,
    and as computation. So a hung device is told from those that wait for it.
    """
    share.world.wait(share.world.mark())
    with share.clock.during(Phase.COMMUNICATION):
        share.world.wait(*reductions)
