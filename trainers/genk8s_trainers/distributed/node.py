"""The processes of one node, over which a sharded model is cut. Their groups last as long as they do."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from genk8s_trainers.distributed.world import DEFAULT_TIMEOUT, GroupBrokenError, World


class Node:
    """Its collectives cannot be broken off, and its processes would deadlock if only some began one.

    So each stretch of them begins with `agree_to_go_on` and waits for no other node. An attempt ends with `leave`.
    """

    def __init__(self, rank: int, size: int, open_store: Callable[[], Any] = dist.HashStore) -> None:
        self.rank, self.size, self._open_store = rank, size, open_store
        self._is_connected = self._is_left = False

    def connect(self, device: torch.device) -> None:
        if self._is_connected:
            return
        store = self._open_store()
        # FSDP needs torch's default group.
        if not dist.is_initialized():
            is_gpu, own = device.type == "cuda", dist.PrefixStore("fsdp", store)
            place: dict[str, Any] = {
                "rank": self.rank,
                "world_size": self.size,
                "device_id": device if is_gpu else None,
            }
            dist.init_process_group("nccl" if is_gpu else "gloo", store=own, timeout=DEFAULT_TIMEOUT, **place)
        self.devices = self._world(store, "devices", device)
        self.hosts = self._world(store, "hosts", torch.device("cpu"))
        """For a thread that saves while the main thread, or a GPU's collective, may be stuck."""
        self._is_connected = True

    def begin_attempt(self) -> None:
        self._is_left = False

    def agree_to_go_on(self, has_work: bool = False) -> bool:
        """Raise `GroupBrokenError` if another process has left the attempt. Returns whether any `has_work`."""
        self._is_left, any_has_work = self.devices.any(False, has_work)
        if self._is_left:
            raise GroupBrokenError
        return any_has_work

    def leave(self) -> None:
        """Meet the others where they next ask whether to go on, unless one has left first. Raises if one is dead."""
        if self._is_connected:
            self.devices.check()
        if self._is_connected and not self._is_left:
            self._is_left = True
            self.devices.any(True, False)

    def _world(self, store: Any, name: str, device: torch.device) -> World:
        world = World(self.rank, self.size, device)
        world.meet(lambda: dist.PrefixStore(name, store))
        world.connect()
        return world
