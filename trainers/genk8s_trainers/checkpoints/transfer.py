"""Sending a state's tensors from one rank to the others, over the training group and without the store."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from genk8s_trainers.checkpoints.shards import TYPE_NAMES, Groups, Shard, cut_into_shards
from genk8s_trainers.distributed.world import World

_TYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_ALIGNMENT = 16

Piece = tuple[str, str, Tensor]
"""A tensor with its group and name."""


def broadcast_groups(groups: Groups, world: World, source: int, on_progress: Callable[[], None]) -> Iterator[Piece]:
    """The `groups` of rank `source`, on every rank. NCCL brings a broadcast into each node once.

    A tensor lasts only until the next one is taken. They arrive in memory of their own, because a group that has broken
    may still write there later.
    """
    plan = world.from_rank(source, lambda: [_layout(shard) for shard in cut_into_shards(groups)])
    scratch = torch.empty(max((length for _, _, length in plan), default=0), dtype=torch.uint8, device=world.device)
    for group, entries, length in plan:
        views = {name: _view(scratch, type_name, shape, start) for name, type_name, shape, start in entries}
        for name, view in views.items() if world.rank == source else ():
            view.copy_(groups[group][name])
        world.wait(world.start_broadcast(scratch[:length], source))
        on_progress()
        yield from ((group, name, view) for name, view in views.items())


def _layout(shard: Shard) -> tuple[str, list[tuple[str, str, list[int], int]], int]:
    entries, end = [], 0
    for name, tensor in shard.tensors.items():
        entries.append((name, TYPE_NAMES[tensor.dtype], list(tensor.shape), end))
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return shard.group, entries, end


def _view(scratch: Tensor, type_name: str, shape: list[int], start: int) -> Tensor:
    dtype = _TYPES[type_name]
    return scratch[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
