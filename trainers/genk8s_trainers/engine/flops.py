"""Counting the arithmetic of a pass, so that no family needs a formula."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

_ATEN = torch.ops.aten


def flops_of(func: Any, args: Any, kwargs: Any, result: Any) -> int:
    """Of one call of an operator, by torch's formulas."""
    operator = func.overloadpacket
    if operator in flop_registry:
        return int(flop_registry[operator](*args, **kwargs, out_val=result))
    if operator is _ATEN._scaled_dot_product_flash_attention_for_cpu:
        return int(sdpa_flop_count(*(tensor.shape for tensor in args[:3])))
    if operator is _ATEN._scaled_dot_product_flash_attention_for_cpu_backward:
        return int(sdpa_backward_flop_count(*(tensor.shape for tensor in args[:4])))
    return 0


class FlopCounter(TorchDispatchMode):
    """Torch's own counter would miss attention on CPUs, and fail on a model that takes gradients in `forward`."""

    def __init__(self) -> None:
        super().__init__()
        self.flops: int = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.flops += flops_of(func, args, kwargs or {}, result)
        return result
