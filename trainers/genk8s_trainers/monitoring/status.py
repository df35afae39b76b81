"""What a rank knows of itself and of the run. It crosses from worker to launcher as JSON."""

import dataclasses
from typing import Any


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
    """An `engine.saver.SaveStats`, with the failures of the whole run."""
    device_seconds: dict[str, float]
