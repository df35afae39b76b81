"""The jump family's settings. Those of the model keep the original's names."""

from dataclasses import dataclass, field

from genk8s_trainers.config import Config, EvalConfig, SampleConfig, setting
from genk8s_trainers.config.schema import PreviewConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.data_config import PUBLISHED_IMAGES, JumpDataConfig
from genk8s_trainers.families.jump.diffusion_config import DiffusionConfig
from genk8s_trainers.families.jump.schedules import check_for_some_data, checked_schedule

NORM_GROUPS = 32


@dataclass
class ModelConfig:
    """Images get the UNet, and all other data the MLP. The data decide the width at both ends."""

    transform: str = setting(
        "none",
        "Applied to the network's input, and undone on its output.",
        choices=("none", "anscombe", "freeman-tukey", "log", "normalize"),
        fixed=True,
    )
    out_activation: str = setting(
        "softplus", "Keeps a jump's prediction above 0.", choices=("none", "relu", "softplus", "sigmoid"), fixed=True
    )
    drop_rate: float = setting(0.0, "Dropout.", minimum=0, maximum=0.99)
    temb_dim: int | None = setting(
        None, "Width of the time's path; null is 4 times the net's.", minimum=1, maximum=65536, fixed=True
    )
    base_dim: int = setting(128, "MLP: its width.", minimum=4, maximum=16384, fixed=True)
    num_layers: int = setting(3, "MLP: its blocks.", minimum=1, maximum=256, fixed=True)
    multiplier: list[int] = setting(
        [1], "MLP: times its width, for all blocks or for each.", minimum=1, maximum=64, fixed=True
    )
    hid_channels: int = setting(32, "UNet: its width, a multiple of 32.", minimum=NORM_GROUPS, maximum=4096, fixed=True)
    ch_multipliers: list[int] = setting(
        [1, 1, 1], "UNet: times its width, at each level.", minimum=1, maximum=64, fixed=True
    )
    num_res_blocks: int = setting(1, "UNet: blocks at each level.", minimum=1, maximum=64, fixed=True)
    apply_attn: list[bool] = setting([False], "UNet: attention, for all levels or for each.", fixed=True)
    scale_shift: bool = setting(False, "UNet: time scales and shifts the features, and is not added.", fixed=True)
    resample_with_conv: bool = setting(False, "UNet: change size with convolutions.", fixed=True)
    resample_with_res: bool = setting(False, "UNet: change size with residual blocks.", fixed=True)

    def check(self) -> None:
        if len(self.multiplier) not in (1, self.num_layers):
            raise UserError(f"model.multiplier must be one number, or one for each of {self.num_layers} layers.")
        if not self.ch_multipliers or len(self.apply_attn) not in (1, len(self.ch_multipliers)):
            raise UserError("model.apply_attn must be one value, or one for each level in model.ch_multipliers.")
        if self.hid_channels % NORM_GROUPS:
            raise UserError(f"model.hid_channels={self.hid_channels} must be a multiple of {NORM_GROUPS}.")
        if self.resample_with_conv and self.resample_with_res:
            raise UserError("model.resample_with_conv and model.resample_with_res exclude each other. Set one.")

    def check_side(self, side: int) -> None:
        if side % 2 ** (len(self.ch_multipliers) - 1):
            raise UserError(
                f"Images of side {side} cannot be halved for {len(self.ch_multipliers)} levels. "
                "Shorten model.ch_multipliers, or prepare them with another data.image_size."
            )


@dataclass
class JumpSampleConfig(SampleConfig):
    use_pred: bool = setting(False, "Give the network's last prediction, not the end of the chain.")
    in_range: bool = setting(False, "Keep each column of a table between its least and greatest training value.")
    progress_every: int = setting(0, "Also write the prediction at every this many steps; 0 is off.", minimum=0)
    top_words: int = setting(10, "Words listed for each document.", minimum=1, maximum=1_000_000)


@dataclass
class JumpPreviewConfig(PreviewConfig):
    xsqrt: bool = setting(False, "Give histograms a square-root x axis.")


@dataclass
class JumpEvalConfig(EvalConfig):
    count: int = setting(
        1024, "Samples drawn for the W1 statistics, or for FD-DINOv2; 0 is off.", minimum=0, maximum=10_000_000
    )


@dataclass
class JumpConfig(Config):
    data: JumpDataConfig = field(default_factory=JumpDataConfig)
    preview: JumpPreviewConfig = field(default_factory=JumpPreviewConfig)
    eval: JumpEvalConfig = field(default_factory=JumpEvalConfig)
    sample: JumpSampleConfig = field(default_factory=JumpSampleConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    diffusion: DiffusionConfig = field(default_factory=DiffusionConfig)

    def check(self) -> None:
        super().check()
        if self.sample.input is not None:
            raise UserError("jump takes no input, as it draws from noise alone. Leave out --input and sample.input.")
        diffusion, transform = self.diffusion, self.model.transform
        for section in (self.data, self.model, diffusion):
            section.check()
        if not diffusion.is_jump and transform not in ("none", "normalize"):
            raise UserError(f"model.transform={transform} is not defined below 0, where Gaussian noise goes. Use none.")
        is_bounded = transform == "log" or (diffusion.z_rescale and diffusion.input_max is not None)
        if self.train.precision == "fp16" and diffusion.is_jump and not is_bounded:
            raise UserError("Counts can pass the range of train.precision=fp16. Use bf16, or model.transform=log.")
        name = self.data.layout or self.data.name
        if name in PUBLISHED_IMAGES:
            self.check_images(PUBLISHED_IMAGES[name][-1])
        elif self.data.chosen_builtin == "norm":
            self.check_range(-float("inf"), 0)
        if stat := self.stated_signal(name):
            checked_schedule(diffusion, stat)
        else:
            check_for_some_data(diffusion)

    def inputs(self) -> dict[str, str | None]:
        return {} if self.data.chosen_builtin else {"data.path": self.data.path}

    def stated_signal(self, data_set: str | None) -> float | None:
        """Return the signal level if the settings fix it, or None if it must be measured on the data."""
        diffusion = self.diffusion
        if diffusion.signal_stat or diffusion.psnr or not diffusion.is_jump:
            return diffusion.signal_stat or 1.0
        return 0.5 if diffusion.bits else self.data.published_stat(data_set)

    def check_images(self, side: int) -> None:
        self.model.check_side(side)
        if self.diffusion.bits and self.data.out_type != "raw":
            raise UserError(f"diffusion.type={self.diffusion.type} needs pixels on 0..255. Add data.out_type=raw.")
        self.check_range(-1 if self.data.out_type == "norm" else 0, 255 if self.data.out_type == "raw" else 1)

    def check_range(self, lowest: float, highest: float) -> None:
        """Raise `UserError` unless the process can take values in this range."""
        diffusion = self.diffusion
        if diffusion.bits and not 0 <= lowest <= highest < 2**diffusion.bits:
            raise UserError(
                f"Values from {lowest:g} to {highest:g} do not fit diffusion.num_bits={diffusion.bits}. "
                "Raise it, or choose another diffusion.type."
            )
        if diffusion.is_jump and (0 if diffusion.bits else lowest) < (diffusion.normalize or [0])[0]:
            raise UserError(
                "Jumps cannot make values below 0, and these data have some once diffusion.normalize is applied. "
                "Lower its mean, use data.out_type=0-1 for images, or choose diffusion.type=gaussian."
            )
