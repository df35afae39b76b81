"""Timing an all-reduce, and telling what carried it. NCCL falls back from RDMA to TCP without a word."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import torch

from genk8s_trainers.distributed.world import World
from genk8s_trainers.utils.formatting import describe_network

log = logging.getLogger(__name__)

_BYTES = {"cpu": 2**22, "cuda": 2**25}
_OPEN_FILES = Path("/proc/self/fd")
NCCL_OVER_TCP = "NCCL over TCP"


def time_all_reduce(world: World, spans_nodes: bool) -> dict[str, Any]:
    """All ranks call it together. The result is the bus bandwidth of nccl-tests: what each rank sends in a second."""
    tensor = torch.zeros(_BYTES[world.device.type] // 4, device=world.device)
    # The first one sets the connections up, and lets all ranks begin the second together.
    world.total(tensor)
    begun = time.perf_counter()
    world.total(tensor)
    seconds, uses_rdma = zip(*world.gather([time.perf_counter() - begun, _has_rdma_device_open()]), strict=True)
    network = {
        "transport": transport_name(world.device, spans_nodes, all(uses_rdma)),
        # The rank that began last has waited for no other.
        "bytes_per_second": 2 * (world.size - 1) / world.size * tensor.nbytes / min(seconds),
        "ranks": world.size,
        "spans_nodes": spans_nodes,
    }
    if world.rank == 0:
        log.info("Gradients are summed by %s.", describe_network(network))
        if network["transport"] == NCCL_OVER_TCP:
            log.warning("Without RDMA more nodes may be slower. Ask for it, or set train.reduce_dtype=bf16.")
    return network


def transport_name(device: torch.device, spans_nodes: bool, uses_rdma: bool) -> str:
    if device.type != "cuda":
        return "Gloo over TCP"
    return "NCCL within a node" if not spans_nodes else "NCCL over RDMA" if uses_rdma else NCCL_OVER_TCP


def _has_rdma_device_open() -> bool:
    """NCCL has no call that names its network, but it keeps only those InfiniBand, RoCE or EFA devices open it uses."""
    for descriptor in _OPEN_FILES.glob("*"):
        with contextlib.suppress(OSError):
            if descriptor.readlink().match("/dev/infiniband/uverbs*"):
                return True
    return False
