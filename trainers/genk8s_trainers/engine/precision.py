"""What `train.precision` means to torch."""

import torch

_AUTOCAST_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: str, enabled: bool = True, may_cache: bool = True) -> torch.autocast:
    kind = _AUTOCAST_TYPES.get(precision) if enabled else None
    return torch.autocast(device.type, kind, enabled=kind is not None, cache_enabled=may_cache)
