"""Compiling a model so that the same code serves every size of its job."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.batches import map_tensors
from genk8s_trainers.engine.reducers import BUCKET_BYTES
from genk8s_trainers.engine.sampler import micro_batch_sizes
from genk8s_trainers.engine.units import differentiates_in_forward


def compiled(module: Any, in_buckets: bool, backend: str = "inductor", dynamic: bool | None = None) -> Any:
    """`in_buckets` cuts the graph as DDP would, so that reductions begin before the pass has ended.

    A model that takes gradients in `forward` is never cut, because that fails inside `torch.func.grad`.
    """
    if not in_buckets or differentiates_in_forward(module):
        return torch.compile(module, backend=backend, dynamic=dynamic)
    from torch._dynamo.backends.distributed import DDPOptimizer

    cutter = DDPOptimizer(BUCKET_BYTES, torch._dynamo.lookup_backend(backend), first_bucket_cap=BUCKET_BYTES)
    return torch.compile(module, backend=cutter.compile_fn, dynamic=dynamic)


def compiled_for_job(
    model: Callable[..., Any], train: TrainConfig, world_sizes: Sequence[int], may_cut: bool = True
) -> Callable[..., Any]:
    sizes = {size for world_size in world_sizes for size in micro_batch_sizes(train, world_size)}
    if train.exact:
        # Rounding must depend neither on a cut of the graph, nor on the sizes that a rank has seen before.
        exact: Callable[..., Any] = compiled(model, False, dynamic=False if len(sizes) > 1 else None)
        return exact
    function: Callable[..., Any] = compiled(model, may_cut and max(world_sizes) > 1)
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
