"""Saying what filled a device, and which setting would make room."""

import torch

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.setup import Training

_MOST_FOR_STATE = 0.5
"""Where the state takes more than this share, sharding is named first."""


def lasting_bytes(training: Training) -> dict[str, int]:
    """What a device holds from one step to the next."""
    groups = training.state.groups
    tensors = {"weights": training.model.parameters(), "optimizer": groups["optimizer"].values()}
    tensors |= {"average": groups["ema"].values()}
    return {name: sum(tensor.nbytes for tensor in group) for name, group in tensors.items()}


def describe_full_device(train: TrainConfig, training: Training | None, peak_bytes: int) -> str:
    """`training` is None if the device filled up while it was being built."""
    for_state = "more processes a node" if train.shard else "train.shard=true with several processes a node"
    if training is None:
        return f"The weights, the optimiser's state and the average alone do not fit the device.\nUse {for_state}."
    lasting = lasting_bytes(training)
    sizes = {
        "weights": lasting["weights"],
        "gradients": sum(p.nbytes for phase in training.updaters.phases.values() for p in phase)
        * (3 if train.exact else 1),
        "the optimiser": lasting["optimizer"],
        "the average": lasting["average"],
    }
    state = sum(sizes.values())
    sizes["activations"] = max(0, peak_bytes - state)
    remedies = [f"a train.micro_batch below {train.micro_batch}"] * (train.micro_batch > 1)
    remedies += ["train.checkpoint_activations=true"] * (not train.checkpoint_activations)
    remedies = [for_state, *remedies] if state > _MOST_FOR_STATE * peak_bytes else remedies or [for_state]
    listed = ", ".join(f"{size / 2**30:.1f} GiB for {what}" for what, size in sizes.items() if size)
    return f"The device ran out of memory, with {listed}.\nUse {', or '.join(remedies)}."


def peak_bytes_of(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
