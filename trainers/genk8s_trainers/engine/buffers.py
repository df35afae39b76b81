"""Keeping the buffers that forward passes change, such as BatchNorm's statistics, equal on all ranks.

Any rank may write a buffer to a checkpoint or evaluate with it, so after each step all must hold the same values.
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from genk8s_trainers.distributed.world import World

_BUCKET_BYTES = 256 * 2**20


class Buffers:
    """A model's persistent buffers. They are looked up each time, because a pass may replace one."""

    def __init__(self, model: nn.Module, world: World) -> None:
        self._world, persistent = world, model.state_dict().keys()
        paths = (name.rpartition(".") for name, _ in model.named_buffers() if name in persistent)
        self._places = [(model.get_submodule(path), name) for path, _, name in paths]

    def copy(self) -> list[Tensor]:
        return [getattr(module, name).detach().clone() for module, name in self._places]

    def restore(self, copies: list[Tensor]) -> None:
        for (module, name), values in zip(self._places, copies, strict=True):
            getattr(module, name).detach().copy_(values)

    def share(self, weight: float | None) -> None:
        """Give all ranks the buffers of rank 0, as DDP would.

        With a `weight`, which is this rank's share of the batch, running statistics are averaged instead.
        """
        if self._world.size == 1:
            return
        statistics: list[Tensor] = []
        others: list[Tensor] = []
        for module, name in self._places:
            is_statistic = isinstance(module, _NormBase) and module.training and name.startswith("running_")
            (statistics if weight and is_statistic else others).append(getattr(module, name).detach())
        if statistics and weight:
            mean = torch.cat(statistics).float().mul_(weight)
            dist.all_reduce(mean)
            torch._foreach_copy_(statistics, mean.split([len(values) for values in statistics]))
        if others:
            assert dist.group.WORLD is not None
            dist._broadcast_coalesced(dist.group.WORLD, others, _BUCKET_BYTES, 0)
