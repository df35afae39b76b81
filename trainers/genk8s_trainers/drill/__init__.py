"""The small model that `genk8s drill` trains. It needs no data and no extra, so every image can run it."""

from dataclasses import dataclass

from genk8s_trainers.config import Config, setting
from genk8s_trainers.family import DRILL, MAIN_PRESET, Family


@dataclass
class DrillConfig(Config):
    cues: str | None = setting(None, "The folder or s3:// URL from which the drill directs it; null is full speed.")


_PRESET = {
    "train": {"exact": True, "threads": 1},
    "schedule": {"name": "cosine", "warmup_steps": 10},
    "ema": {"decay": 0.9},
    # The recovery times are read from the times of the steps.
    "log": {"every_steps": 1},
    # A drill's restarts must not raise the alerts that watch real runs.
    "metrics": {"port": None},
}

FAMILY = Family(
    name=DRILL,
    summary="A denoiser of points on a circle, which `genk8s drill` trains",
    schema=DrillConfig,
    task="genk8s_trainers.drill.task:DrillTask",
    preset_folder=None,
    main_preset=MAIN_PRESET,
    preset_values={MAIN_PRESET: _PRESET},
)
