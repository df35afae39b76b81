"""The group of processes that share a step, and how they agree on small things."""

import contextlib
import copy
import json
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from genk8s_trainers.distributed.transport import TRANSPORTS, Gloo, Pending, Transport
from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.pod import node_name
from genk8s_trainers.utils.threads import in_thread

T = TypeVar("T")

# Our launcher notices a hang long before this. The timeout matters only under another launcher, such as torchrun.
DEFAULT_TIMEOUT = timedelta(hours=2)
DEVICE_SECONDS = 5.0
"""How long a device has to finish its own work after a fault, and to abort a group."""
_POLL_SECONDS = 0.02


class GroupBrokenError(BaseException):
    """The group cannot go on. Like KeyboardInterrupt, it must pass through the handlers in a family's code."""


def count_gpus(setting: str) -> int:
    """The GPUs that `train.device` allows."""
    return torch.cuda.device_count() if setting != "cpu" and torch.cuda.is_available() else 0


def require_gpus(wanted: int) -> None:
    """Raise a plain `Genk8sError`, after which a pod is started again, unless this many GPUs work."""
    try:
        if found := count_gpus("cuda"):
            # A driver may list GPUs that it cannot start.
            torch.cuda.init()
    except RuntimeError as error:
        raise Genk8sError(f"{node_name()} cannot start its GPUs ({error}). Check that node's driver.") from None
    if found < wanted:
        raise Genk8sError(
            f"{node_name()} should have {counted(wanted, 'GPU')}, and torch finds {found}. "
            "Check that node's driver, and that the image has a CUDA build of torch."
        )


def pick_device(setting: str, local_rank: int = 0) -> torch.device:
    count = count_gpus(setting)
    if not count:
        if setting == "cuda":
            raise MissingGpuError("train.device=cuda, but torch finds no GPU. Check the driver.")
        return torch.device("cpu")
    if local_rank >= count:
        raise MissingGpuError(f"There are more processes on this node than its {count} GPUs. Lower --procs.")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def place_from_environment() -> tuple[int, int, int]:
    """The rank, world size and local rank that torchrun or Slurm's srun gave this process."""
    for names in (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")):
        if names[0] in os.environ and names[1] in os.environ:
            rank, size, local_rank = (int(os.environ.get(name, 0)) for name in names)
            return rank, size, local_rank
    return 0, 1, 0


def is_peer_failure(error: BaseException) -> bool:
    """Whether a collective failed because of another process. Gloo says so only in a plain RuntimeError's text."""
    signs = ("gloo/transport", "Connection closed by peer", "Connection reset by peer", "Gloo connectFullMesh")
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and any(s in str(error) for s in signs))


def store_from_environment() -> Any:
    """Torch's key-value store at MASTER_ADDR and MASTER_PORT."""
    if "MASTER_ADDR" not in os.environ:
        raise UserError("Several processes need a place to meet. Set MASTER_ADDR to the host of rank 0.")
    os.environ.setdefault("MASTER_PORT", "29500")
    rank, size, _ = place_from_environment()
    return next(dist.rendezvous("env://", rank, size, timeout=DEFAULT_TIMEOUT))[0]


class World:
    """The ranks of one attempt. Large tensors go over the device's own transport, and all else as JSON over gloo.

    Every wait goes through `wait`, so that another thread can end it by setting `broken`.
    """

    def __init__(self, rank: int, size: int, device: torch.device, broken: threading.Event | None = None) -> None:
        self.rank, self.size, self.device = rank, size, device
        self._transport = TRANSPORTS.get(device.type, Gloo)(device)
        self._host: Transport = Gloo(torch.device("cpu"))
        self._hosts: list[Transport] = [self._host]
        self._store: Any = None
        self._replicas: World | None = None
        self._is_connected = size == 1
        self._broken = broken or threading.Event()
        self._in_use: list[Tensor] = []

    @classmethod
    def alone(cls, device: torch.device) -> "World":
        return cls(0, 1, device)

    @property
    def replicas(self) -> "World":
        """The ranks that hold the same part of the state as this one: all of them, unless the model is sharded."""
        return self._replicas or self

    def meet(self, open_store: Callable[[], Any]) -> None:
        """Wait until all ranks have come to torch's key-value store."""
        if self.size > 1:
            self._store = self._set_up(open_store)
            self._connect_host()

    def connect(self, parts: int = 1) -> None:
        """Connect the devices, after `meet`. A sharded state has `parts`, one for each of a node's ranks."""
        if parts > 1:
            self._replicas = World(self.rank // parts, self.size // parts, self.device, self._broken)
            self._replicas.meet(lambda: dist.PrefixStore(f"part-{self.rank % parts}", self._store))
            self._replicas.connect()
        if self.size > 1:
            self._connect(self._transport, "device")
            # NCCL sets up more at its first collective, which should not come when memory is fullest.
            self.wait(self.start_sum(torch.zeros(1, device=self.device)))

    def for_another_thread(self) -> "World":
        """The same ranks with a gloo group of their own, since a group's collectives must come in one order."""
        other = copy.copy(self)
        other._host, other._is_connected, other._in_use = Gloo(torch.device("cpu")), self.size == 1, []
        self._hosts.append(other._host)
        return other

    def break_off(self) -> None:
        """End every wait, now and later, with `GroupBrokenError`. Any thread may call it."""
        self._broken.set()

    def check(self) -> None:
        if self._broken.is_set():
            raise GroupBrokenError

    def wait(self, *pending: Pending) -> None:
        deadline = time.monotonic() + DEFAULT_TIMEOUT.total_seconds()
        with self._breaking_with_peers():
            for has_finished in pending:
                while not has_finished(_POLL_SECONDS):
                    self.check()
                    if self.size > 1 and time.monotonic() > deadline:
                        raise GroupBrokenError("The other ranks did not answer.")

    def result(self, future: "futures.Future[T]") -> T:
        """Wait for the work of another thread."""
        while not futures.wait([future], _POLL_SECONDS).done:
            self.check()
        return future.result()

    def pause(self, seconds: float) -> None:
        self._broken.wait(seconds)
        self.check()

    def mark(self) -> Pending:
        """The work that this rank has queued on its device so far."""
        return self._transport.mark()

    def abort(self) -> None:
        """Give the group up. Call it only when every rank that lives has stopped waiting for it.

        Raises `Genk8sError` if the device stays stuck, which only a new process can mend.
        """
        self.break_off()
        worlds = {self, self.replicas}
        # One abort may wait for the whole device, and so for the other.
        aborts = [in_thread(world._transport.abort) for world in worlds]
        if futures.wait(aborts, DEVICE_SECONDS).not_done:
            raise Genk8sError(f"Rank {self.rank} could not abort its broken group within {DEVICE_SECONDS:.0f} s.")
        for world, aborting in zip(worlds, aborts, strict=True):
            aborting.result()
            world._in_use.clear()
            for transport in (world._transport, *world._hosts):
                in_thread(transport.release)

    def start_sum(self, tensor: Tensor) -> Pending:
        """Sum over the ranks in place. If the group breaks, the tensor may be written to at any later time."""
        with self._breaking_with_peers():
            return self._holding(tensor, self._transport.all_reduce(tensor))

    def start_broadcast(self, tensor: Tensor, source: int) -> Pending:
        """The same for a copy from rank `source`."""
        with self._breaking_with_peers():
            return self._holding(tensor, self._transport.broadcast(tensor, source))

    def total(self, tensor: Tensor) -> Tensor:
        """Sum it over the ranks, in place."""
        if self.size > 1:
            self.wait(self.start_sum(tensor))
        return tensor

    def gather_rows(self, rows: Tensor, whole: Tensor) -> Tensor:
        """Fill `whole` with each rank's rows, in equal blocks. A rank may have fewer rows than its block."""
        blocks = list(whole.chunk(self.size))
        blocks[self.rank][: len(rows)] = rows
        if self.size > 1:
            own = blocks[self.rank].clone()
            self.wait(self._transport.all_gather(blocks, own))
        return whole

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors with those of rank 0."""
        for tensor in tensors if self.size > 1 else ():
            shared = tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)
            self.wait(self.start_broadcast(shared, 0))
            tensor.copy_(shared)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        if self.size == 1:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)
        self.wait(self._connect_host().all_reduce(raised))
        return [bool(count) for count in raised.tolist()]

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        if self.size == 1:
            return [value]
        content = json.dumps(value).encode()
        longest = max(int(length) for length in self._all_gather(torch.tensor([len(content)])))
        own = torch.frombuffer(bytearray(content.ljust(longest)), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self._all_gather(own)]

    def broadcast(self, content: bytes, source: int = 0) -> bytes:
        """The `content` of rank `source`, on every rank."""
        if self.size == 1:
            return content
        length = torch.tensor(len(content))
        self.wait(self._connect_host().broadcast(length, source))
        buffer = bytearray(content) if self.rank == source else bytearray(int(length))
        if buffer:
            self.wait(self._host.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source))
        return bytes(buffer)

    def from_rank(self, source: int, compute: Callable[[], T]) -> T:
        """A JSON value that only one rank computes, on every rank."""
        content = json.dumps(compute()).encode() if self.rank == source else b""
        shared: T = json.loads(self.broadcast(content, source))
        return shared

    def from_rank_0(self, compute: Callable[[], T]) -> T:
        return self.from_rank(0, compute)

    @contextlib.contextmanager
    def _breaking_with_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_peer_failure(error):
                raise
            self.break_off()
            raise GroupBrokenError(str(error)) from None

    def _all_gather(self, own: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(own) for _ in range(self.size)]
        self.wait(self._connect_host().all_gather(parts, own))
        return parts

    def _holding(self, tensor: Tensor, pending: Pending) -> Pending:
        """Keep the tensor until the work has finished or been aborted, so that its memory is not given out again."""
        self._in_use.append(tensor)

        def has_finished(seconds: float) -> bool:
            if is_done := pending(seconds):
                self._in_use = [other for other in self._in_use if other is not tensor]
            return is_done

        return has_finished

    def _connect_host(self) -> Transport:
        self.check()
        if not self._is_connected:
            self._connect(self._host, f"host-{self._hosts.index(self._host)}")
            self._is_connected = True
        return self._host

    def _connect(self, transport: Transport, name: str) -> None:
        store = dist.PrefixStore(name, self._store)
        self._set_up(lambda: transport.connect(store, self.rank, self.size, DEFAULT_TIMEOUT))

    def _set_up(self, work: Callable[[], T]) -> T:
        """Torch blocks until all ranks have come, and one may never come. So another thread does the waiting."""
        try:
            return self.result(in_thread(work))
        except RuntimeError as error:
            self.break_off()
            raise GroupBrokenError(str(error)) from None
