"""What NVIDIA's driver says of itself and of a GPU's memory. An unprivileged pod may ask this much through NVML."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch


class Version(NamedTuple):
    name: str
    cuda: int
    """The highest major version of CUDA that it runs."""


class Driver:
    """An answer is None where NVML is missing or refuses the question, as it does for a MIG slice."""

    def version(self) -> Version | None:
        with _asking() as nvml:
            return Version(nvml.nvmlSystemGetDriverVersion(), nvml.nvmlSystemGetCudaDriverVersion() // 1000)
        return None

    def defect_of(self, device: torch.device) -> str | None:
        # Counts of ECC errors are no evidence, because the memory that caused them may have been replaced since.
        with _asking() as nvml:
            *_, is_pending, has_failed = nvml.nvmlDeviceGetRemappedRows(_handle_of(nvml, device))
            if has_failed:
                return "has bad memory that it could not remap, and must be replaced"
            return "has bad memory, and needs a reset to remap it" if is_pending else None
        # GPUs before Ampere retire pages instead.
        with _asking() as nvml:
            if nvml.nvmlDeviceGetRetiredPagesPendingStatus(_handle_of(nvml, device)):
                return "has bad memory, and needs a reset to retire it"
        return None


def _handle_of(nvml: Any, device: torch.device) -> Any:
    # NVML ignores CUDA_VISIBLE_DEVICES, so its numbers may not be CUDA's.
    return nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


@contextlib.contextmanager
def _asking() -> Iterator[Any]:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        # A context manager must yield, so a failed start is left to show in the first question.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
        yield pynvml
