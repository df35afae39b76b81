"""The check that a node passes before it joins a job: its driver, and each device's memory and arithmetic."""

import contextlib
import socket
from typing import NamedTuple

import torch

from genk8s_trainers.distributed.torch_setup import one_thread
from genk8s_trainers.distributed.world import require_gpus
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.hardware.driver import Driver, Version
from genk8s_trainers.hardware.records import NodeCheck
from genk8s_trainers.utils.pod import machine_name, node_name


class Effort(NamedTuple):
    memory_bytes: int
    matrix_rows: int
    products: int
    types: tuple[torch.dtype, ...]


EFFORTS = {
    "cpu": Effort(2**20, 128, 2, (torch.float32,)),
    "cuda": Effort(2**30, 4096, 20, (torch.float32, torch.float16)),
}
_ALTERNATING_BITS = 0x5555555555555555


def check_node(wanted_gpus: int, used_gpus: int, driver: Driver | None = None, may_compute: bool = True) -> NodeCheck:
    """The node must have `wanted_gpus`, and its first `used_gpus` are tried. With none, its CPU is.

    Without `may_compute` only the driver is asked, because workers may hold the devices.
    """
    driver, check = driver or Driver(), NodeCheck(machine_name(), socket.gethostname())
    version = driver.version() if wanted_gpus or used_gpus else None
    check.driver = version.name if version else None
    try:
        if wanted_gpus or used_gpus:
            require_gpus(wanted_gpus)
    except Genk8sError as error:
        check.failure = _why_too_old(version) or str(error)
        return check
    for device in [torch.device("cuda", index) for index in range(used_gpus)] or [torch.device("cpu")]:
        defect, name = None, f"GPU {device.index}" if used_gpus else "CPU"
        try:
            check.devices.append(torch.cuda.get_device_name(device) if used_gpus else name)
            defect = driver.defect_of(device) if used_gpus else None
            defect = defect or (_try_out(device) if may_compute else None)
        except RuntimeError as error:
            # Another program may hold the device, or the image may have no code for it.
            cause = str(error).partition("\n")[0]
            check.failure = check.failure or f"{node_name()} cannot compute on its {name}: {cause}"
        if defect and not check.is_defective:
            check.failure, check.is_defective = f"{node_name()} failed its check: its {name} {defect}.", True
    return check


def _why_too_old(version: Version | None) -> str | None:
    """Only asked once CUDA has failed, since NVIDIA's compatibility package lets some older drivers run a newer one."""
    needed = torch.version.cuda
    if version is None or needed is None or version.cuda >= int(needed.partition(".")[0]):
        return None
    return (
        f"{node_name()} has the driver {version.name}, which runs CUDA up to {version.cuda}, and the image has CUDA "
        f"{needed}. Upgrade the driver, or use an image whose torch is built for CUDA {version.cuda}."
    )


def _try_out(device: torch.device) -> str | None:
    effort = EFFORTS[device.type]
    # A device that another program has filled is not defective.
    with one_thread(), contextlib.suppress(torch.OutOfMemoryError):
        if not _keeps_what_is_written(device, effort):
            return "does not keep what is written to its memory"
        if not _multiplies_correctly(device, effort):
            return "multiplies matrices wrongly"
    return None


def _keeps_what_is_written(device: torch.device, effort: Effort) -> bool:
    memory = torch.empty(effort.memory_bytes // 8, dtype=torch.int64, device=device)
    return all(memory.fill_(bits).eq(bits).all() for bits in (_ALTERNATING_BITS, ~_ALTERNATING_BITS))


def _multiplies_correctly(device: torch.device, effort: Effort) -> bool:
    """Sums of -1, 0 and 1 are exact in any type and order, so the product's row sums are known beforehand."""
    shape = 2, effort.matrix_rows, effort.matrix_rows
    left, right = torch.randint(-1, 2, shape, dtype=torch.int8, generator=torch.Generator().manual_seed(0)).to(device)
    expected = (left * right.sum(1)).sum(1)
    for dtype in effort.types:
        factors = left.to(dtype), right.to(dtype)
        if not all(torch.mm(*factors).sum(1, dtype=torch.float64).eq(expected).all() for _ in range(effort.products)):
            return False
    return True
