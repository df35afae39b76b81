"""Summing gradients over micro-batches and ranks, bucket by bucket while the backward pass goes on.

DDP cannot serve here. It belongs to one process group, and it lets the update be queued behind a reduction that may
later be aborted.
"""

import contextlib
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from genk8s_trainers.distributed.transport import Pending
from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import UserError

BUCKET_BYTES = 25 * 2**20
FIXED_POINT = 2.0**40


@dataclasses.dataclass(eq=False)
class Bucket:
    """Parameters of one type whose gradients are reduced as one flat tensor."""

    parameters: list[nn.Parameter]

    @functools.cached_property
    def size(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters)

    @functools.cached_property
    def _strides(self) -> list[tuple[int, ...]]:
        return [torch.empty_like(parameter, device="meta").stride() for parameter in self.parameters]

    def views(self, flat: Tensor) -> list[Tensor]:
        """A part of `flat` for each parameter, in that parameter's layout, which fused optimisers need."""
        views, start = [], 0
        for parameter, strides in zip(self.parameters, self._strides, strict=True):
            views.append(flat.as_strided(parameter.shape, strides, start))
            start += parameter.numel()
        return views

    def take_gradients(self, views: list[Tensor]) -> None:
        """Move the gradients into the views. A parameter that has none gets zeros."""
        pairs = list(zip(views, self.parameters, strict=True))
        if present := [(view, parameter.grad) for view, parameter in pairs if parameter.grad is not None]:
            torch._foreach_copy_([view for view, _ in present], [gradient for _, gradient in present])
        for view, parameter in pairs:
            if parameter.grad is None:
                view.zero_()
            parameter.grad = None

    def put_gradients(self, flat: Tensor) -> None:
        for parameter, view in zip(self.parameters, self.views(flat.to(self.parameters[0].dtype)), strict=True):
            parameter.grad = view


def buckets_of(parameters: Sequence[nn.Parameter]) -> list[Bucket]:
    """The last parameters come first, because the backward pass usually reaches them first."""
    buckets: list[Bucket] = []
    filling: dict[torch.dtype, tuple[Bucket, int]] = {}
    for parameter in reversed(parameters):
        bucket, room = filling.get(parameter.dtype, (None, 0))
        if bucket is None or parameter.nbytes > room:
            bucket, room = Bucket([]), BUCKET_BYTES
            buckets.append(bucket)
        bucket.parameters.append(parameter)
        filling[parameter.dtype] = bucket, room - parameter.nbytes
    return buckets


class Checksum(Protocol):
    size: int

    def take(self) -> Tensor:
        """That many booleans, on the device."""


class Reducer(ABC):
    """The gradients of one phase. A step calls `begin`, then `listening` and `take_rest` for each pass, and `finish`.

    All ranks send the buckets in one order. The last one also carries a checksum of the weights, the step's flags and
    which parameters were used, so that these need no collective of their own.
    """

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self.parameters, self._buckets = list(parameters), buckets_of(parameters)
        self._bucket_of = {p: number for number, bucket in enumerate(self._buckets) for p in bucket.parameters}
        self._reached: set[nn.Parameter] = set()
        self._missing: list[int] = []
        self._is_listening = self._may_start_early = False
        self._is_reached_twice = False
        self._done = 0
        # With one bucket there is nothing to begin early, and hooks would only cost time.
        for parameter in self.parameters if len(self._buckets) > 1 else ():
            parameter.register_post_accumulate_grad_hook(self._note_reached)

    def begin(self, world: World, loss_scale: Tensor | None, checksum: Checksum | None = None) -> None:
        """`checksum` is taken after the last pass, so that it covers whatever the gradients were computed from."""
        self._world, self._loss_scale, self._checksum = world, loss_scale, checksum
        self.checksums: Tensor | None = None
        """Their sum over the ranks, once the reductions have finished."""
        self._pending: list[Pending] = []
        self._flats: list[Tensor] = []
        self._used: set[nn.Parameter] = set()
        for parameter in self.parameters:
            parameter.grad = None

    @contextlib.contextmanager
    def listening(self, is_last: bool = False, is_trial: bool = False) -> Iterator[None]:
        """Encloses a forward and backward pass. A trial only shows whether a parameter is reached twice."""
        self._is_listening, self._is_last, self._done = True, is_last, 0
        self._may_start_early = not (is_trial or self._is_reached_twice) and self._takes_this_pass()
        self._reached, self._missing = set(), [len(bucket.parameters) for bucket in self._buckets]
        try:
            yield
        finally:
            self._is_listening = False

    def take_rest(self, flags: Sequence[bool]) -> list[Pending]:
        """Returns the reductions that are under way."""
        if self._takes_this_pass():
            while self._done < len(self._buckets):
                self._take_next(flags)
        return self._pending

    def finish(self, flags: Sequence[bool]) -> list[bool]:
        """Once the reductions have finished, leave the unscaled sums in `.grad`. Returns all ranks' flags.

        As in plain PyTorch, `.grad` is None for a parameter that no sample has used, so optimisers leave it alone.
        """
        agreed, used = list(flags), [parameter in self._used for parameter in self.parameters]
        if self._world.size > 1:
            counts = [bool(count) for count in self._flats[-1][-len(flags) - len(used) :].tolist()]
            agreed, used = counts[: len(flags)], counts[len(flags) :]
        self._put_sums()
        for parameter, is_used in zip(self.parameters, used, strict=True):
            if not is_used and self._flats:
                parameter.grad = None
        self._flats, self._pending, self.checksums = [], [], None
        return agreed

    def _note_reached(self, parameter: Tensor) -> None:
        assert isinstance(parameter, nn.Parameter)
        if not self._is_listening:
            return
        if parameter in self._reached:
            # Reentrant checkpointing does this to a shared parameter. Its first gradient is then not its last.
            self._is_reached_twice, self._may_start_early = True, False
            if self._bucket_of[parameter] < self._done:
                raise UserError("A parameter got a second gradient in one pass. Checkpoint with use_reentrant=False.")
            return
        self._reached.add(parameter)
        self._missing[self._bucket_of[parameter]] -= 1
        while self._may_start_early and self._done < len(self._buckets) - 1 and not self._missing[self._done]:
            self._take_next(())

    @torch.no_grad()
    def _take_next(self, flags: Sequence[bool]) -> None:
        bucket, self._done = self._buckets[self._done], self._done + 1
        self._used.update(parameter for parameter in bucket.parameters if parameter.grad is not None)
        is_sent = self._is_last and self._world.size > 1
        has_tail = self._world.size > 1 and bucket is self._buckets[-1]
        room = ((self._checksum.size if self._checksum else 0) + len(flags) + len(self.parameters)) * has_tail
        flat = self._take(self._done - 1, room)
        if is_sent and has_tail:
            tail = torch.tensor([*flags, *(parameter in self._used for parameter in self.parameters)])
            flat[-len(tail) :].copy_(tail, non_blocking=True)
            if self._checksum:
                self.checksums = flat[-room : -len(tail)].copy_(self._checksum.take())
        if is_sent:
            self._pending.append(self._world.start_sum(flat))

    @abstractmethod
    def _takes_this_pass(self) -> bool:
        """Whether the gradients are moved into the buckets in this pass."""

    @abstractmethod
    def _take(self, number: int, tail: int) -> Tensor:
        """Put a bucket's gradients into its entry of `_flats`, which ends in `tail` spare elements.

        Each step has new ones, because a broken group may still write to those of an earlier step.
        """

    @abstractmethod
    def _put_sums(self) -> None: ...


class FloatReducer(Reducer):
    """Autograd accumulates. Micro-batches are weighted by their share of the batch, so the ranks' sums are added."""

    def __init__(self, parameters: Sequence[nn.Parameter], in_bf16: bool = False) -> None:
        super().__init__(parameters)
        self._in_bf16 = in_bf16

    def _takes_this_pass(self) -> bool:
        return self._is_last and self._world.size > 1

    def _take(self, number: int, tail: int) -> Tensor:
        bucket = self._buckets[number]
        first = bucket.parameters[0]
        dtype = torch.bfloat16 if self._in_bf16 and first.dtype == torch.float32 else first.dtype
        self._flats.append(flat := first.new_empty(bucket.size + tail, dtype=dtype))
        bucket.take_gradients(bucket.views(flat))
        return flat

    def _put_sums(self) -> None:
        for bucket, flat in zip(self._buckets, self._flats, strict=False):
            bucket.put_gradients(flat)
        if self._loss_scale is not None and (gradients := [p.grad for p in self.parameters if p.grad is not None]):
            torch._foreach_div_(gradients, self._loss_scale)


class ExactReducer(Reducer):
    """Each micro-batch's gradient is rounded to a multiple of 2^-40 and summed as integers, which is associative."""

    def __init__(self, parameters: Sequence[nn.Parameter], micro_batches: int) -> None:
        super().__init__(parameters)
        self._largest = 2.0**62 / micro_batches

    def _takes_this_pass(self) -> bool:
        return True

    def _take(self, number: int, tail: int) -> Tensor:
        bucket = self._buckets[number]
        scaled = bucket.parameters[0].new_empty(bucket.size + 1, dtype=torch.float32)
        bucket.take_gradients(bucket.views(scaled))
        # One more element counts the micro-batches that were bad.
        scaled[-1] = self._scale(scaled[:-1])
        if number == len(self._flats):
            self._flats.append(scaled.new_empty(len(scaled) + tail, dtype=torch.int64))
            self._flats[number][: len(scaled)].copy_(scaled)
        else:
            self._flats[number][: len(scaled)].add_(scaled.long())
        return self._flats[number]

    def _scale(self, values: Tensor) -> Tensor:
        """Make them whole numbers, in place. Says whether any is not finite, or might overflow the sum."""
        values.mul_(FIXED_POINT if self._loss_scale is None else FIXED_POINT / self._loss_scale).round_()
        lowest, highest = values.aminmax()
        return ~(highest.maximum(-lowest) < self._largest)

    def _put_sums(self) -> None:
        sums = list(zip(self._buckets, self._flats, strict=True))
        is_bad = torch.stack([flat[bucket.size] for bucket, flat in sums]).any()
        factor = torch.where(is_bad, torch.nan, 1 / FIXED_POINT)
        for bucket, flat in sums:
            bucket.put_gradients(flat[: bucket.size].float().mul_(factor))
