"""Readings of a GPU. They come from the allocator and from NVML, so none waits for the GPU's work."""

import contextlib

import torch

from genk8s_trainers.config.schema import TrainConfig

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first name that the device's contains counts.
_PEAK_TFLOPS = {
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "A100": 312,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
}


def read_gpu(device: torch.device, train: TrainConfig, flops_per_second: float | None) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    readings: dict[str, float] = {"memory_bytes": torch.cuda.memory_reserved(device)}
    # NVML may be missing, and a MIG slice refuses these.
    with contextlib.suppress(Exception):
        readings["utilization_ratio"] = torch.cuda.utilization(device) / 100
        readings["power_watts"] = torch.cuda.power_draw(device) / 1000
    name = torch.cuda.get_device_name(device)
    peak = next((tflops * 1e12 for model, tflops in _PEAK_TFLOPS.items() if model in name), None)
    if peak and flops_per_second:
        # TF32 has half the peak of the 16-bit types.
        readings["mfu_ratio"] = flops_per_second / (peak / 2 if train.precision == "fp32" else peak)
    return readings
