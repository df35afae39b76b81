"""Noticing ranks that no longer hold the same weights, which no sum of gradients would ever bring together again."""

import math

import torch
from torch import nn

from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.utils.formatting import some_of

_ROUNDING = 1e-4
"""Devices of different models may round an update otherwise."""


def check_replicas(model: nn.Module, world: World) -> None:
    """Raise on all ranks if any has other weights than the first that holds the same part. They call it together."""
    if world.replicas.size == 1:
        return
    trained = {name: weights.detach() for name, weights in model.named_parameters() if weights.requires_grad}
    own = torch.stack([norm.float() for norm in torch._foreach_norm(list(trained.values()))]).nan_to_num().tolist()
    first = world.replicas.from_rank_0(lambda: own)
    apart = [
        name for name, *pair in zip(trained, own, first, strict=True) if not math.isclose(*pair, rel_tol=_ROUNDING)
    ]
    if any(world.any(bool(apart))):
        rank, names = next((rank, names) for rank, names in enumerate(world.gather(apart)) if names)
        raise ReplicasDifferError(
            f"Rank {rank} has other weights than the first ranks, in {some_of(names)}, so this step is not kept.\n"
            "Let `forward` change no parameter, and keep no count of steps in the task. `genk8s check` may say more."
        )


class ReplicasDifferError(Genk8sError):
    """New processes all begin from one checkpoint, so another attempt may do better."""
