"""Setting torch up for this machine and this run."""

import ctypes
import os
import platform

import torch

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.utils.process import usable_cores

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def configure_torch(train: TrainConfig, processes_here: int = 1) -> None:
    torch.set_num_threads(1 if train.exact else _threads(processes_here))
    _keep_freed_memory()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    torch.backends.cudnn.benchmark = not train.exact
    if train.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if train.exact != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(train.exact)


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed memory to the system.

    Otherwise each step would have to fault the memory of its activations in again, page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)


def _threads(processes_here: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal():
        return max(1, int(asked))
    # A pod may use all of its node's cores. But when the node is busy, threads beyond its reservation only spin and
    # slow it down.
    cores, reserved = usable_cores(), os.environ.get("GENK8S_CORES", "")
    return max(1, min(cores, int(reserved) if reserved.isdecimal() else cores) // processes_here)
