"""A rank's groups without the other ranks. Every collective ends at once, as if the others had sent the same."""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from genk8s_trainers.distributed.node import Node
from genk8s_trainers.distributed.transport import Pending, Transport
from genk8s_trainers.distributed.world import World

CPU = torch.device("cpu")


class _Unconnected(Transport):
    summed_bytes = 0

    def connect(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        pass

    def mark(self) -> Pending:
        return lambda _: True

    def _watch(self, work: Any) -> Pending:
        return self.mark()

    def all_reduce(self, tensor: Tensor) -> Pending:
        self.summed_bytes += tensor.nbytes
        return self.mark()

    def all_gather(self, parts: list[Tensor], own: Tensor) -> Pending:
        for part in parts:
            part.copy_(own)
        return self.mark()

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        return self.mark()

    def abort(self) -> None:
        pass


class LoneWorld(World):
    """Rank 0 of `size`. A sharded state has `parts`, one for each of a node's ranks."""

    def __init__(self, size: int, parts: int = 1) -> None:
        super().__init__(0, size, CPU)
        self.sums = self._transport = _Unconnected(CPU)
        self._host, self._is_connected = _Unconnected(CPU), True
        if parts > 1:
            self._replicas = LoneWorld(size // parts)
            self.sums = self._replicas.sums


@contextlib.contextmanager
def lone_node(size: int) -> Iterator[Node]:
    """The first of a node's processes. FSDP gets torch's own stand-in for a group."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    try:
        node = Node(0, size)
        node.devices = node.hosts = LoneWorld(size)
        yield node
    finally:
        dist.destroy_process_group()
