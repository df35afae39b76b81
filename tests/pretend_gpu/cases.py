"""What runs on the pretend GPU."""

from typing import NamedTuple


class Case(NamedTuple):
    family: str
    settings: str
    draws: tuple[str, ...] = ("",)
    """The settings of each `genk8s sample`."""
    preset: str = "tiny"


_INPUT = "sample.input=input.png"
CASES = {
    "randar-bf16": Case(
        "randar",
        "train.precision=bf16 data.workers=1",
        (
            "sample.extrapolate=true",
            f"{_INPUT} sample.box=0,0,8,8",
            f"{_INPUT} sample.extend=4,0,4,0",
            "sample.top_k=3 sample.top_p=0.8 sample.npz=true sample.size=16",
        ),
    ),
    "randar-fp16-exact": Case(
        "randar", "train.precision=fp16 train.exact=true model.n_kv_head=1 model.drop_path_rate=0.1"
    ),
    "randar-text": Case("randar", "train.precision=fp16 text.encoder=./t5", ("sample.prompts=red",)),
    "vq-bf16": Case(
        "vq",
        "train.precision=bf16 model.entropy_loss_ratio=0.1 adversarial.enabled=true adversarial.layers=1",
        ("", _INPUT),
    ),
    "jump-bf16": Case(
        "jump", "train.precision=bf16 diffusion.pred_type=ratio diffusion.trapezoid=true", ("sample.progress_every=5",)
    ),
    "jump-continuous-exact": Case("jump", "train.exact=true diffusion.continuous=true diffusion.p_self_cond=0.5"),
    "flowsr-bf16": Case(
        "flowsr",
        "train.precision=bf16 model.use_group_norm=true model.num_channels=32",
        (
            "sample.use_ode_sampler=rk45 sample.ode_tol=0.1",
            f"{_INPUT} sample.min_size=16 sample.use_ode_sampler=heun sample.sample_N=1",
            "sample.noise_var=0.01",
        ),
    ),
    "flowsr-student": Case(
        "flowsr",
        "model.use_group_norm=true model.num_channels=32 distill.teacher=flowsr-bf16 sample.ode_tol=0.1",
    ),
    "flowsr-realsr": Case("flowsr", "ir.degradation=realsr"),
    "ebm-upsampler": Case(
        "ebm",
        "model.form=epsilon model.upscale_factor=2 sample.respacing=2",
        (_INPUT, "sample.operation=mixture sample.labels=[0,1]"),
    ),
    "ebm-bf16": Case(
        "ebm",
        "train.precision=bf16 sample.respacing=2 sample.moves=1",
        tuple(f"sample.sampler={name} sample.labels=[0,1]" for name in ("mala", "hmc")),
    ),
    "ebm-points": Case(
        "ebm", "diffusion.steps=3 sample.moves=1 model.mlp.n_layers=1 model.mlp.h_dim=8", preset="notebook_product"
    ),
    "mira-fp16": Case("mira", "train.precision=fp16 render.chunk_points=2048", (f"{_INPUT} sample.formats=[gif,ply]",)),
}

_MIXED = "got tensors on both the CPU and the GPU"
MISTAKES = {
    "forward": _MIXED,
    "buffer": _MIXED,
    "index": _MIXED,
    "total": _MIXED,
    "generator": "got a generator of the CPU",
    "preview": "NumPy cannot read a tensor on the GPU",
    "sample": _MIXED,
}
"""Where planted.py can make a mistake, and how the pretend GPU refuses it."""
