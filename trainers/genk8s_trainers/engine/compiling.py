"""Compiling a model so that the same code serves every size of its job."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.batches import map_tensors
from genk8s_trainers.engine.reducers import BUCKET_BYTES
from genk8s_trainers.engine.sampler import micro_batch_sizes


def compiled(module: nn.Module, in_buckets: bool, backend: str = "inductor", dynamic: bool | None = None) -> Any:
    """`in_buckets` cuts the graph as DDP would, so that reductions begin before the pass has ended.

    A model that takes gradients in `forward` is never cut, because that fails inside `torch.func.grad`.
    """
    if not in_buckets or any(getattr(part, "differentiates_in_forward", False) for part in module.modules()):
        return torch.compile(module, backend=backend, dynamic=dynamic)
    from torch._dynamo.backends.distributed import DDPOptimizer

    cutter = DDPOptimizer(BUCKET_BYTES, torch._dynamo.lookup_backend(backend), first_bucket_cap=BUCKET_BYTES)
    return torch.compile(module, backend=cutter.compile_fn, dynamic=dynamic)


def compiled_for_job(model: nn.Module, train: TrainConfig, world_sizes: Sequence[int]) -> Callable[..., Any]:
    sizes = {size for world_size in world_sizes for size in micro_batch_sizes(train, world_size)}
    if train.exact:
        # Rounding must depend neither on a cut of the graph, nor on the sizes that a rank has seen before.
        exact: Callable[..., Any] = compiled(model, False, dynamic=False if len(sizes) > 1 else None)
        return exact
    function: Callable[..., Any] = compiled(model, max(world_sizes) > 1)
    if len(sizes) == 1:
        return function

    def leave_length_open(tensor: Tensor) -> Tensor:
        if tensor.ndim and len(tensor) in sizes:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return tensor

    def for_any_size(*args: Any, **keywords: Any) -> Any:
        # Torch would do the same at the second size that it sees, but the whole job would wait for it then.
        map_tensors(leave_length_open, (args, keywords))
        return function(*args, **keywords)

    return for_any_size
