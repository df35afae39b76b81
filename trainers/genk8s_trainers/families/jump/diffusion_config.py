"""The settings of the process, under the original's names."""

from dataclasses import dataclass

from genk8s_trainers.config import setting
from genk8s_trainers.errors import UserError

JUMP_LOSSES = ("kl", "kl_simple", "kl_rev", "kl_alpha")
GAUSSIAN_LOSSES = ("mse", "mae", "huber")


@dataclass
class DiffusionConfig:
    type: str = setting(
        "ordinal_jump",
        "Poisson jumps or Gaussian noise, on the values or on their bits.",
        choices=("ordinal_jump", "bit_jump", "gaussian", "bit_gaussian"),
        fixed=True,
    )
    num_bits: int = setting(8, "Bits of a value, for the bit types.", minimum=1, maximum=24, fixed=True)
    timesteps: int = setting(100, "Steps of the sampler.", minimum=2, maximum=10_000, fixed=True)
    continuous: bool = setting(False, "Train at any time from 0 to 1, not only at the steps.", fixed=True)
    decay_schedule: str = setting(
        "beta_linear", "What is scheduled (beta, alpha or logsnr) and its shape, joined by `_`.", fixed=True
    )
    beta_start: float = setting(0.001, "The first beta.", minimum=0, maximum=0.999999, fixed=True)
    beta_end: float | None = setting(
        None, "The last beta; null solves for `logsnr_end`.", minimum=0, maximum=1, fixed=True
    )
    alpha_start: float = setting(1.0, "The first share of signal.", minimum=0, maximum=1, fixed=True)
    alpha_end: float | None = setting(
        None, "The last share of signal; null solves for `logsnr_end`.", minimum=0, maximum=1, fixed=True
    )
    logsnr_start: float = setting(10.0, "Log-SNR at the clean end.", minimum=-50, maximum=50, fixed=True)
    logsnr_end: float = setting(-12.0, "Log-SNR at the noisy end.", minimum=-100, maximum=50, fixed=True)
    lbd: float | None = setting(
        10.0, "Counts per unit of data; null solves for `logsnr_start`.", minimum=1e-12, fixed=True
    )
    signal_stat: float | None = setting(
        None, "The data's mean, by which log-SNR is measured; null takes the data's.", minimum=1e-30, fixed=True
    )
    psnr: bool = setting(False, "Measure log-SNR by a peak of 1, not by the mean.", fixed=True)
    pred_type: str = setting(
        "x_0",
        "What the network predicts: the data, a form of the noise, or for jumps the data's `ratio` to a plain guess.",
        choices=("x_0", "eps", "eps_anscombe", "eps_freeman_tukey", "ratio"),
        fixed=True,
    )
    loss_type: str | None = setting(
        None, "Null is `kl` for jumps and `mse` for Gaussian noise.", choices=JUMP_LOSSES + GAUSSIAN_LOSSES
    )
    var_type: str = setting("fixed_small", "The Gaussian sampler's variance.", choices=("fixed_small", "fixed_large"))
    trapezoid: bool = setting(False, "Correct every second jump for the error of the one before, at no cost.")
    z_rescale: bool = setting(False, "Give the network counts divided by their rate.", fixed=True)
    input_min: float | None = setting(None, "With `z_rescale`, the least input.", fixed=True)
    input_max: float | None = setting(None, "With `z_rescale`, the greatest input.", fixed=True)
    clip_min: float | None = setting(None, "The least prediction in sampling.")
    clip_max: float | None = setting(None, "The greatest prediction in sampling.")
    normalize: list[float] = setting([], "A mean to subtract and a deviation to divide by; empty is off.", fixed=True)
    p_self_cond: float = setting(
        0.0, "Share of samples that also see the network's own guess.", minimum=0, maximum=1, fixed=True
    )
    momentum: float = setting(0.0, "Smooths that guess over the sampler's steps.", minimum=0, maximum=1)

    @property
    def is_jump(self) -> bool:
        return self.type.endswith("jump")

    @property
    def bits(self) -> int:
        """The number of bits for each value, or 0 if the process works on the values themselves."""
        return self.num_bits if self.type.startswith("bit") else 0

    @property
    def loss(self) -> str:
        return self.loss_type or ("kl" if self.is_jump else "mse")

    def check(self) -> None:
        losses = JUMP_LOSSES if self.is_jump else GAUSSIAN_LOSSES
        if self.loss not in losses:
            raise UserError(f"diffusion.type={self.type} has no loss {self.loss}. Choose from: {', '.join(losses)}.")
        if not self.is_jump and self.pred_type.startswith("eps_"):
            raise UserError(f"diffusion.pred_type={self.pred_type} is for jumps only. Choose x_0 or eps.")
        if self.normalize and (len(self.normalize) != 2 or self.normalize[1] <= 0):
            raise UserError("diffusion.normalize must be a mean and a deviation above 0, such as [0, 10].")
        for name, low, high in (("input", self.input_min, self.input_max), ("clip", self.clip_min, self.clip_max)):
            if high is not None and ((low is not None and low >= high) or (self.is_jump and high <= 0)):
                raise UserError(f"diffusion.{name}_max={high:g} leaves no range. Raise it, or set it to null.")
