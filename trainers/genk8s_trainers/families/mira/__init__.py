"""MIRA (github.com/SwayamInSync/MIRA), a small LRM (Hong et al., arXiv:2311.04400): one image to a 3D object."""

from pathlib import Path

from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="mira",
    summary="One image to a 3D object, by a triplane transformer and a volume renderer",
    schema=MiraConfig,
    task="genk8s_trainers.families.mira.task:MiraTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="base",
)
