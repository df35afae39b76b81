"""The limits of a container that would otherwise show only later, and obscurely: its disk, shared and locked memory."""

import logging
import os
import re
import resource
import shutil
from pathlib import Path

from genk8s_trainers.config import Config
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import is_remote
from genk8s_trainers.utils.cache_dir import room_for_shards
from genk8s_trainers.utils.pod import node_name

log = logging.getLogger(__name__)

_SHARED_MEMORY, _RDMA_DEVICES, _STATUS = Path("/dev/shm"), Path("/dev/infiniband"), Path("/proc/self/status")
_MIB = 2**20
_SHARED_BYTES_A_PROCESS = 256 * _MIB
_LOCKED_BYTES = 1024 * _MIB
_IPC_LOCK = 1 << 14


def check_limits(config: Config, procs: int, may_use_rdma: bool) -> None:
    """Call it before any worker is started, as they inherit the limit that it raises."""
    if is_remote(config.data.path or "") and (room := room_for_shards() / 2**30) < config.data.cache_gib:
        log.info("The data cache holds up to %.3g GiB here. For more, submit with data.cache_gib.", room)
    _check_shared_memory(procs)
    if may_use_rdma:
        _check_locked_memory()


def _check_shared_memory(procs: int) -> None:
    """Warn, and do not refuse, as a small model with small batches may do with less."""
    wanted = procs * _SHARED_BYTES_A_PROCESS
    if _SHARED_MEMORY.is_dir() and (free := shutil.disk_usage(_SHARED_MEMORY).free) < wanted:
        log.warning(
            "%s has %d MiB free, so data loaders and NCCL may die of a bus error. Give it %d MiB or more: in a pod, "
            "raise --memory or the volume's sizeLimit, and under Docker, --shm-size.",
            *(_SHARED_MEMORY, free // _MIB, wanted // _MIB),
        )


def _check_locked_memory() -> None:
    """Refuse a node on which NCCL would choose RDMA, and then fail to register its buffers."""
    is_declined = os.getenv("NCCL_IB_DISABLE") == "1" or os.getenv("NCCL_NET", "").lower() == "socket"
    if is_declined or not any(_RDMA_DEVICES.glob("uverbs*")):
        return
    _, limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    if limit == resource.RLIM_INFINITY or limit >= _LOCKED_BYTES or _has_ipc_lock("CapEff"):
        return
    if _has_ipc_lock("CapBnd") and "GENK8S_NODE" in os.environ:
        fix = "The pod has IPC_LOCK, which its image does not hand on. Rebuild that from genk8s's Dockerfile"
    else:
        fix = "Submit with --ipc-lock"
    raise Genk8sError(
        f"{node_name()} has RDMA devices, but may lock only {limit / _MIB:.3g} MiB of memory. {fix}, or have the "
        "administrator set LimitMEMLOCK=infinity with `systemctl edit containerd`. NCCL_IB_DISABLE=1 trains over TCP."
    )


def _has_ipc_lock(capability_set: str) -> bool:
    found = re.search(rf"^{capability_set}:\s*(\w+)", _STATUS.read_text(), re.MULTILINE)
    return bool(found and int(found[1], 16) & _IPC_LOCK)
