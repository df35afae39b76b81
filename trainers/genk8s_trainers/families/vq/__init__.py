"""LlamaGen's VQ tokenizer (Sun et al., arXiv:2406.06525), trained on your own images."""

from pathlib import Path

from genk8s_trainers.families.vq.config import VqConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="vq",
    summary="A tokenizer that turns images into the grids of codes that randar learns",
    schema=VqConfig,
    task="genk8s_trainers.families.vq.task:VqTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="vq16",
)
