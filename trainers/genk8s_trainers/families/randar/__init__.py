"""RandAR: images of a class or a caption, generated in random orders (Pang et al., arXiv:2412.01827)."""

from pathlib import Path

from genk8s_trainers.families.randar.config import RandarConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="randar",
    summary="Images of a class or a caption, from a transformer that predicts codes in any order",
    schema=RandarConfig,
    task="genk8s_trainers.families.randar.task:RandarTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="randar_l_0.3b_llamagen",
)
