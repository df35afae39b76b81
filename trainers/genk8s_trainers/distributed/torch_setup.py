"""Setting torch up for this machine and this run."""

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

import torch

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.utils.process import usable_threads

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT, _LARGEST_KEPT_WHEN_SHARDED = 32 * 2**20, 2 * 2**20
"""Gathered weights come and go between gradients that stay, which would leave the heap full of holes."""


def configure_torch(train: TrainConfig, processes_here: int = 1) -> None:
    torch.set_num_threads(train.threads or (1 if train.exact else usable_threads(processes_here)))
    _keep_freed_memory(_LARGEST_KEPT_WHEN_SHARDED if train.shard else _LARGEST_KEPT)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
    torch.backends.cudnn.benchmark = not train.exact
    if train.exact:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if train.exact != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(train.exact)


@contextlib.contextmanager
def configured_for_now(train: TrainConfig, device: torch.device) -> Iterator[None]:
    """The threads and the precision of `configure_torch`, in a process that is not ours and gets its own back."""
    with contextlib.ExitStack() as stack:
        if (threads := usable_threads()) != torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if device.type == "cuda":
            # Reading these fails once the process has chosen through `fp32_precision`, and that choice then holds.
            with contextlib.suppress(RuntimeError):
                matmul, cudnn = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
                stack.callback(torch.set_float32_matmul_precision, matmul)
                stack.callback(setattr, torch.backends.cudnn, "allow_tf32", cudnn)
                torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = train.tf32
        yield


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if (threads := torch.get_num_threads()) > 1:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(1)
        yield


def _keep_freed_memory(largest: int) -> None:
    """Stop glibc from returning freed blocks of up to this size to the system.

    Otherwise each step would have to fault the memory of its activations in again, page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, largest)
        mallopt(_M_TRIM_THRESHOLD, 512 * 2**20)
