"""What a plan is asked, and what it answers. The client reads this without torch."""

import dataclasses

from genk8s_trainers.monitoring.cards import Card

USABLE_SHARE = 0.9
"""Of a card's memory. The rest is left for CUDA, NCCL, the kernels' workspaces and the allocator's gaps."""
USUAL_CARD, USUAL_MFU = "H100", 0.4


@dataclasses.dataclass(frozen=True)
class Hardware:
    nodes: int
    procs: int
    """On each node."""
    card: Card | None
    """None for CPUs."""
    mfu: float = USUAL_MFU

    @property
    def ranks(self) -> int:
        return self.nodes * self.procs


@dataclasses.dataclass
class Memory:
    """One device's, at the job's own settings."""

    micro_batch: int
    passes: int
    bytes: int
    parts: dict[str, int]
    usable_bytes: int | None


@dataclasses.dataclass
class Fit:
    largest_micro_batch: int
    """0 if not even one sample fits."""
    is_whole_share: bool
    """Whether that is all that a process has to do in a step, so that a larger one would change nothing."""
    needs_sharding: bool
    largest_unsharded_micro_batch: int
    remedy: list[str] | None
    """If no micro-batch fits, settings with which one does, where there are any."""


@dataclasses.dataclass
class Traffic:
    """What is sent in a step."""

    bytes_per_device: int
    bytes_per_node: int
    """To other nodes."""


@dataclasses.dataclass
class Time:
    step_seconds: float
    hours: float | None
    gpu_hours: float | None


@dataclasses.dataclass
class Storage:
    checkpoint_bytes: int
    snapshot_bytes: int
    most_checkpoints: int | None
    snapshots: int | None
    bytes: int | None


@dataclasses.dataclass
class Plan:
    family: str
    hardware: Hardware
    parameters: int
    frozen_parameters: int
    global_batch: int
    steps: int | None
    """None if they follow from the size of a data set that is not at hand."""
    memory: Memory
    fit: Fit | None
    host_bytes: dict[str, int]
    """What a node needs beside its devices' memory."""
    flops_per_step: float
    traffic: Traffic
    time: Time | None
    storage: Storage
    notes: list[str]
