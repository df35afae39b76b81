"""Making the CPU keep the same tensors for a backward pass as a GPU does."""

import contextlib
import functools
import importlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from genk8s_trainers.planning.shapes import map_nested

_IN_FLOAT32 = (
    *("layer_norm", "group_norm", "rms_norm", "softmax.int", "log_softmax.int", "softplus", "logsumexp"),
    *("exp", "expm1", "log", "log1p", "pow.Tensor_Scalar", "pow.Tensor_Tensor", "reciprocal", "rsqrt"),
    *("sum", "sum.dim_IntList", "cumsum", "linalg_vector_norm"),
    *("upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
"""The common operators that autocast runs in float32 on CUDA alone, from torch's `ATen/autocast_mode.h`."""


@contextlib.contextmanager
def like_cuda() -> Iterator[None]:
    """The kernels are replaced in torch's dispatcher, so that a checkpointed block gets them in its second pass too."""
    # By default, torch's optimisers update all tensors at once only on a GPU, which takes more memory.
    optimizers = importlib.import_module("torch.optim.optimizer")
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(optimizers, "_get_foreach_kernels_supported_devices", lambda: ["cpu"]),
    ):
        for name in _IN_FLOAT32:
            library.impl(name, functools.partial(_in_float32, operator.attrgetter(name)(torch.ops.aten)), "AutocastCPU")
        kernels = {"dropout": _dropout, "rms_norm": _rms_norm, "scaled_dot_product_attention": _attention}
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradCPU")
        yield


def _in_float32(function: Any, *args: Any, **kwargs: Any) -> Any:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16) else value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)):
        return function(*map_nested(widened, args), **kwargs)


def _dropout(values: Tensor, share: float, is_training: bool) -> Tensor:
    """Its mask takes one byte an element, where the CPU's has the type of the values."""
    return torch.native_dropout(values, share, True)[0] if is_training and share else values


def _rms_norm(values: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """The fused kernel keeps only its input, as a layer norm does."""
    return torch.native_layer_norm(values, shape, weight, None, eps or 1e-6)[0]


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any = None, _: float = 0, *more: Any, **by: Any) -> Any:
    """With dropout, only the CPU falls back to keeping all of the attention's weights."""
    return torch.ops.aten.scaled_dot_product_attention.default.decompose(query, key, value, mask, 0.0, *more, **by)
