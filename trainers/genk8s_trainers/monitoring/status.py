"""What a rank knows of itself and of the run. It crosses from worker to launcher as JSON."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Standing:
    """What a worker has to offer between two attempts."""

    step: int | None = None
    """The finished step whose whole state it holds, if any."""
    is_warm: bool = False
    """Whether it has built and compiled the model."""
    can_go_on: bool = True
    """If not, it can only save what it holds, and a new process must take its place."""
    is_orderly: bool = True
    """Whether it ended its attempt together with the other ranks."""
    is_device_stuck: bool = False


@dataclasses.dataclass
class WorkerStatus:
    rank: int
    world_size: int
    step: int
    has_stepped: bool
    """Whether this attempt has finished a step."""
    last_step: int
    total_steps: int
    samples: int
    lr: float | None
    window: dict[str, Any] | None
    """The latest `engine.meter.Window`."""
    flops_per_second: float | None
    gpu: dict[str, float]
    skipped: dict[str, int]
    has_diverged: bool
    evaluation_failures: dict[str, int]
    """Of the `preview` and of the `evaluation`, in the whole run."""
    evaluation_errors: dict[str, str]
    restarts: dict[str, int]
    checkpoint: dict[str, Any]
    """An `engine.save_stats.SaveStats`."""
    device_seconds: dict[str, float]
    network: dict[str, Any] | None = None
    slowness: dict[str, Any] | None = None
    """A `hardware.records.Finding`, for as long as its node is slow."""
    evictions: dict[str, int] = dataclasses.field(default_factory=dict)
    """The job's, by defect. Only the launcher knows them, and fills them in."""
