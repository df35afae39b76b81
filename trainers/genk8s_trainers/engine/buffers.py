"""Keeping the buffers that forward passes change, such as BatchNorm's statistics, equal on all ranks.

Any rank may write a buffer to a checkpoint or evaluate with it, so after each step all must hold the same values.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from genk8s_trainers.distributed.transport import Pending
from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of


def refuse_own_collectives(model: nn.Module) -> None:
    if synced := [name for name, module in model.named_modules() if isinstance(module, nn.SyncBatchNorm)]:
        raise UserError(
            f"{some_of(synced)} would not be synchronised, because a job's group may be replaced at any step.\n"
            "Use BatchNorm, whose statistics are averaged over the ranks."
        )


class Buffers:
    """A model's persistent buffers. They are looked up each time, because a pass may replace one."""

    def __init__(self, model: nn.Module) -> None:
        persistent = model.state_dict().keys()
        paths = (name.rpartition(".") for name, _ in model.named_buffers() if name in persistent)
        self._places = [(model.get_submodule(path), name) for path, _, name in paths]

    def copy(self) -> list[Tensor]:
        return [getattr(module, name).detach().clone() for module, name in self._places]

    def restore(self, copies: list[Tensor]) -> None:
        for (module, name), values in zip(self._places, copies, strict=True):
            getattr(module, name).detach().copy_(values)

    @contextlib.contextmanager
    def sharing(self, world: World, weight: float | None) -> Iterator[list[Pending]]:
        """Give all ranks the buffers of rank 0, as DDP would. The block must wait for the collectives that it is given.

        With a `weight`, which is this rank's share of the batch, running statistics are averaged instead.
        """
        groups: dict[torch.dtype | None, list[Tensor]] = {}
        for module, name in self._places:
            is_statistic = isinstance(module, _NormBase) and module.training and name.startswith("running_")
            buffer = getattr(module, name).detach()
            groups.setdefault(None if weight and is_statistic else buffer.dtype, []).append(buffer)
        flats = {kind: torch.cat([buffer.flatten() for buffer in buffers]) for kind, buffers in groups.items()}
        if weight and None in flats:
            flats[None] = flats[None].float().mul_(weight)
        yield [
            world.start_sum(flat) if kind is None else world.start_broadcast(flat.view(torch.uint8), 0)
            for kind, flat in flats.items()
        ]
        for kind, buffers in groups.items():
            pieces = flats[kind].split([buffer.numel() for buffer in buffers])
            torch._foreach_copy_(buffers, [piece.view(b.shape) for piece, b in zip(pieces, buffers, strict=True)])
