"""Energy-based diffusion models, composed by MCMC (Du et al., arXiv:2302.11552)."""

from pathlib import Path

from genk8s_trainers.families.ebm.config import EbmConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="ebm",
    summary="Diffusion models with an energy, whose products, mixtures and negations are drawn by MCMC",
    schema=EbmConfig,
    task="genk8s_trainers.families.ebm.task:EbmTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="blender64",
)
