"""A noise-augmented conditional flow for super-resolution (Zhu et al., OFTSR, arXiv:2412.09465)."""

from pathlib import Path

from genk8s_trainers.families.flowsr.config import FlowSrConfig
from genk8s_trainers.family import Family

FAMILY = Family(
    name="flowsr",
    summary="Upscales and denoises images, by a flow from the blurred image to a sharp one",
    schema=FlowSrConfig,
    task="genk8s_trainers.families.flowsr.task:FlowSrTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="ir_fm_DIV2K",
)
