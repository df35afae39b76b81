"""Doing one piece of work with all of this machine's GPUs."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import torch

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.distributed.torch_setup import configure_torch
from genk8s_trainers.distributed.world import count_gpus, pick_device
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.utils.logging import log_to_stdout
from genk8s_trainers.utils.process import check_process_count

_LEAVE_SECONDS = 5.0


def count_processes(asked: int | None, device_setting: str) -> int:
    """By default one for each GPU, or one."""
    gpus = count_gpus(device_setting)
    if gpus and asked and asked > gpus:
        raise UserError(f"There are more processes on this node than its {gpus} GPUs. Lower --procs.")
    check_process_count(asked or 1)
    return asked or gpus or 1


def configure_process(train: TrainConfig) -> torch.device:
    """Take this process's share of the cores, and its device."""
    configure_torch(train, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return pick_device(train.device, int(os.environ.get("LOCAL_RANK", 0)))


@contextlib.contextmanager
def helped_by(work: Callable[[], object], processes: int) -> Iterator[None]:
    """Do `work` in `processes - 1` others too, while the caller does it in the block.

    Nothing watches them: the caller takes over the part of one that dies, and so meets its error, if there is one.
    """
    context = multiprocessing.get_context("spawn")
    logs_to_stderr = sys.stdout is sys.stderr
    helpers = [
        context.Process(target=_help, args=(work, number, processes, logs_to_stderr)) for number in range(1, processes)
    ]
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    try:
        for helper in helpers:
            helper.start()
        yield
    finally:
        del os.environ["LOCAL_WORLD_SIZE"]
        started = [helper for helper in helpers if helper.pid]
        for helper in started:
            helper.terminate()
        for helper in started:
            helper.join(_LEAVE_SECONDS)
            helper.kill()


def _help(work: Callable[[], object], number: int, processes: int, logs_to_stderr: bool) -> None:
    os.environ.update(LOCAL_RANK=str(number), LOCAL_WORLD_SIZE=str(processes))
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Leaving by an exception gives the claimed part back at once.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if logs_to_stderr:
        sys.stdout = sys.stderr
    log_to_stdout(warnings_only=True)
    with contextlib.suppress(Genk8sError):
        work()


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
