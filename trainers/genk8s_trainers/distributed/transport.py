"""What differs between devices in a collective: starting it, asking whether it has finished, and aborting it."""

import contextlib
import functools
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Pending = Callable[[float], bool]
"""Work that is under way. Calling it waits for up to that many seconds, and says whether the work has finished."""

_EVENT_POLL_SECONDS = 0.0001


class Transport(ABC):
    """One process group. Its collectives only start the work, and never make the device's own queue wait for it.

    So the state can still be read while a collective is stuck. After `abort`, work that was under way may report that
    it has finished although its result is garbage, on this rank and on its neighbours.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._group: Any = None

    @abstractmethod
    def connect(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        """Call it on a thread of its own."""

    @abstractmethod
    def mark(self) -> Pending:
        """The work that has been queued on this device so far. It needs no connection."""

    @abstractmethod
    def _watch(self, work: Any) -> Pending: ...

    def all_reduce(self, tensor: Tensor) -> Pending:
        return self._watch(self._group.allreduce([tensor]))

    def all_gather(self, parts: list[Tensor], own: Tensor) -> Pending:
        return self._watch(self._group.allgather([parts], [own]))

    def broadcast(self, tensor: Tensor, source: int) -> Pending:
        options = dist.BroadcastOptions()
        options.rootRank = source
        return self._watch(self._group.broadcast([tensor], options))

    @abstractmethod
    def abort(self) -> None:
        """Free the device of work that will never finish. It may itself never return."""

    def release(self) -> None:
        """Drop the group. This blocks for as long as gloo waits for a frozen peer."""
        self._group = None


class Gloo(Transport):
    def connect(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        # Gloo's threads inherit this from the thread that connects. One that displaced another on waking would spin on
        # that one's lock, for milliseconds on a machine with no idle core.
        with contextlib.suppress(AttributeError, OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        self._group = dist.ProcessGroupGloo(store, rank, size, timeout)

    def mark(self) -> Pending:
        return lambda _: True

    def _watch(self, work: Any) -> Pending:
        def has_finished(seconds: float) -> bool:
            # A timeout and a failure raise the same error. Only a failure completes the work, and then raises again.
            with contextlib.suppress(RuntimeError):
                return bool(work.wait(timedelta(seconds=seconds)))
            return bool(work.is_completed() and work.wait())

        return has_finished

    def abort(self) -> None:
        """Gloo holds no device, and cannot be made to stop waiting."""


class Nccl(Transport):
    def connect(self, store: Any, rank: int, size: int, timeout: timedelta) -> None:
        # Otherwise torch aborts the group by itself on an error, while other ranks may still be training.
        os.environ |= {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
        # NVIDIA's resiliency extension reports that NVLink's multicast does not survive an abort.
        os.environ.setdefault("NCCL_NVLS_ENABLE", "0")
        torch.cuda.set_device(self.device)
        # NCCL allocates outside of torch's cache, which may hold all of the memory by now.
        torch.cuda.empty_cache()
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        self._group = dist.ProcessGroupNCCL(store, rank, size, options)
        self._group._set_sequence_number_for_group()
        self._group.eager_connect_single_device(self.device)
        self._waiting = torch.cuda.Stream(self.device)

    def mark(self) -> Pending:
        return functools.partial(_poll, torch.cuda.current_stream(self.device).record_event())

    def _watch(self, work: Any) -> Pending:
        # `wait` makes the current stream wait, so it is called on one that has nothing else to do.
        with torch.cuda.stream(self._waiting):
            work.wait()
            return self.mark()

    def abort(self) -> None:
        if self._group is not None:
            torch.cuda.set_device(self.device)
            self._group.abort()


def _poll(event: Any, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (has_finished := event.query()) and time.monotonic() < deadline:
        time.sleep(_EVENT_POLL_SECONDS)
    return bool(has_finished)


TRANSPORTS: dict[str, type[Transport]] = {"cpu": Gloo, "cuda": Nccl}
