"""A noise-augmented conditional flow for super-resolution (Zhu et al., OFTSR, arXiv:2412.09465)."""

from pathlib import Path

from genk8s_trainers.families.flowsr.config import NO_DISTILLING, NO_REALSR, FlowSrConfig
from genk8s_trainers.family import Family

_NO_STUDENT = f"{NO_DISTILLING}. Bring a trained one with `genk8s import flowsr --weights FILE`, or train a teacher."

FAMILY = Family(
    name="flowsr",
    summary="Upscales and denoises images, by a flow from the blurred image to a sharp one",
    schema=FlowSrConfig,
    task="genk8s_trainers.families.flowsr.task:FlowSrTask",
    preset_folder=Path(__file__).parent / "presets",
    main_preset="ir_fm_DIV2K",
    refused_presets={f"dis_fm_{data}": _NO_STUDENT for data in ("ffhq", "DIV2K", "imagenet")} | {"realsr": NO_REALSR},
)
