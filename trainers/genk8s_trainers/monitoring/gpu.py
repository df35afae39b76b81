"""Readings of a GPU. They come from the allocator and from NVML, so none waits for the GPU's work."""

import contextlib

import torch

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.monitoring.cards import card_named


def read_gpu(device: torch.device, train: TrainConfig, flops_per_second: float | None) -> dict[str, float]:
    if device.type != "cuda":
        return {}
    readings: dict[str, float] = {"memory_bytes": torch.cuda.memory_reserved(device)}
    # NVML may be missing, and a MIG slice refuses these.
    with contextlib.suppress(Exception):
        readings["utilization_ratio"] = torch.cuda.utilization(device) / 100
        readings["power_watts"] = torch.cuda.power_draw(device) / 1000
    if flops_per_second and (card := card_named(torch.cuda.get_device_name(device))):
        readings["mfu_ratio"] = flops_per_second / card.peak_flops(train)
    return readings
