"""Learning to Jump: generation by Poisson thinning and thickening (Chen and Zhou, arXiv:2305.18375)."""

from pathlib import Path

from genk8s_trainers.families.jump.config import JumpConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="jump",
    summary="Tables of counts, documents, ratings and images, grown from zero in Poisson jumps",
    schema=JumpConfig,
    task="genk8s_trainers.families.jump.task:JumpTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="cifar10_ordinal_jump",
)
