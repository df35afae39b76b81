"""The group of processes that share a step, and how they agree on small things."""

import dataclasses
import json
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from genk8s_trainers.errors import Genk8sError, MissingGpuError, UserError
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.utils.pod import node_name

T = TypeVar("T")

# Our launcher notices a hang long before this. The timeout matters only under another launcher, such as torchrun.
DEFAULT_TIMEOUT = timedelta(hours=2)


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


@dataclasses.dataclass(frozen=True)
class World:
    """Gradients go over torch's default group. All methods here use a gloo group beside it, and pickle nothing."""

    rank: int
    size: int
    device: torch.device
    group: Any = None
    timeout: timedelta = DEFAULT_TIMEOUT

    @classmethod
    def alone(cls, device: torch.device) -> "World":
        return cls(0, 1, device)

    @classmethod
    def join(
        cls, rank: int, size: int, device: torch.device, store: Any = None, timeout: timedelta = DEFAULT_TIMEOUT
    ) -> "World":
        """Meet the other ranks through `store`, or else at MASTER_ADDR and MASTER_PORT."""
        if size == 1:
            return cls.alone(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        return cls(rank, size, device, timeout=timeout).for_another_thread()

    @classmethod
    def from_environment(cls, device_setting: str) -> "World":
        rank, size, local_rank = place_from_environment()
        if size > 1 and "MASTER_ADDR" not in os.environ:
            raise UserError("Several processes need a place to meet. Set MASTER_ADDR to the host of rank 0.")
        os.environ.setdefault("MASTER_PORT", "29500")
        return cls.join(rank, size, pick_device(device_setting, local_rank))

    def for_another_thread(self) -> "World":
        """The same ranks with a group of their own, since a group's collectives must come in one order."""
        if self.size == 1:
            return self
        return dataclasses.replace(self, group=dist.new_group(backend="gloo", timeout=self.timeout))

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return self.start_any(*flags)()

    def start_any(self, *flags: bool) -> Callable[[], list[bool]]:
        """The same in the background. A rank that needs the answer calls the result, which waits for it."""
        if self.size == 1:
            return lambda: list(flags)
        raised = torch.tensor(flags, dtype=torch.uint8)
        work: Any = dist.all_reduce(raised, dist.ReduceOp.MAX, group=self.group, async_op=True)

        def answer() -> list[bool]:
            work.wait()
            return [bool(flag) for flag in raised.tolist()]

        return answer

    def barrier(self) -> None:
        self.any(False)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank."""
        if self.size == 1:
            return [value]
        content = json.dumps(value).encode()
        longest = torch.tensor(len(content))
        dist.all_reduce(longest, dist.ReduceOp.MAX, group=self.group)
        own = torch.frombuffer(bytearray(content.ljust(int(longest))), dtype=torch.uint8)
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own, group=self.group)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def broadcast(self, content: bytes, source: int = 0) -> bytes:
        """The `content` of rank `source`, on every rank."""
        if self.size == 1:
            return content
        length = torch.tensor(len(content))
        dist.broadcast(length, source, group=self.group)
        buffer = bytearray(content) if self.rank == source else bytearray(int(length))
        if buffer:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), source, group=self.group)
        return bytes(buffer)

    def from_rank_0(self, compute: Callable[[], T]) -> T:
        """A JSON value that only rank 0 computes, on every rank."""
        shared: T = json.loads(self.broadcast(json.dumps(compute()).encode() if self.rank == 0 else b""))
        return shared
