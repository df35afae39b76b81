"""Checksums of tensors, computed on their device. Any one flipped bit changes them."""

import functools
import platform
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
import xxhash
from torch import Tensor

QUICK_BITS = 32
_COLUMNS = 251
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_CPU_INFO = Path("/proc/cpuinfo")


def quick_checksum(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """`QUICK_BITS` booleans. It reads each tensor once, copies none, and does not wait for the device."""
    sums = []
    for tensor in tensors:
        values = tensor.detach()
        if values.itemsize not in _INTEGERS:
            values = values.unsqueeze(-1).view(torch.int32)
        # A sum in a wider type would first copy the tensor. In its own type it wraps around, which loses no flip.
        kind = _INTEGERS[values.itemsize]
        sums.append(values.view(kind).sum(dtype=kind).to(device))
    total = torch.stack(sums).sum(dtype=torch.int64)
    return (total >> torch.arange(QUICK_BITS, device=device)).bitwise_and(1).bool()


def digests_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Unlike a plain sum, these also change if values trade places or two flips cancel, but for 1 case in 251."""
    folded = {name: _folded(tensor) for name, tensor in tensors.items()}
    return {name: xxhash.xxh3_64_hexdigest(content.cpu().numpy().data) for name, content in folded.items()}


def _folded(tensor: Tensor) -> Tensor:
    """Its bytes as rows of 64-bit words, summed into one row. So at most 4 KB of it leave the device."""
    content = tensor.detach().flatten()
    if content.storage_offset() * content.itemsize % 8 or content.stride() != (1,):
        content = content.clone(memory_format=torch.contiguous_format)
    content = content.view(torch.uint8)
    end = len(content) - len(content) % (8 * _COLUMNS)
    if not end:
        return content
    return torch.cat([content[:end].view(torch.int64).view(-1, _COLUMNS).sum(0).view(torch.uint8), content[end:]])


def rounding_of(device: torch.device) -> str:
    """Devices for which this is the same compute an update to the same bits."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{_cpu_model()} {torch.backends.cpu.get_cpu_capability()} {torch.get_num_threads()}"


@functools.cache
def _cpu_model() -> str:
    lines = _CPU_INFO.read_text().splitlines() if _CPU_INFO.exists() else []
    return next((line for line in lines if line.startswith(("model name", "CPU part"))), platform.machine())
