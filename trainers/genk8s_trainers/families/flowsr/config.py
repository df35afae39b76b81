"""The family's settings. Where the original has one, it keeps its name, misspelt or not."""

import re
from dataclasses import dataclass, field, replace

from genk8s_trainers.config import Config, DataConfig, SampleConfig, setting
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.lpips import SMALLEST_SIDE, LpipsConfig
from genk8s_trainers.config.schema import EmaConfig, InitConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.networks.guided_unet_config import GuidedUNetConfig

SMALLEST_SCORED = 11
"""The smallest side that can be scored, which is the size of SSIM's window."""

_PUBLISHERS = {
    "ffhq_10m.pt": " from github.com/DPS2022/diffusion-posterior-sampling",
    "256x256_diffusion_uncond.pt": " from github.com/openai/guided-diffusion",
}
_NAMED_TIMES = ("uniform", "t0", "t1", "t0t1")


@dataclass
class ModelConfig(GuidedUNetConfig):
    img_size: int = setting(
        256, "The side that `attention_resolutions` refers to.", minimum=1, maximum=8192, fixed=True
    )
    use_input_skip: bool = setting(False, "Add the network's input to its output.", fixed=True)
    num_classes: int | None = setting(
        None, "Tell the network each image's class folder.", minimum=1, maximum=1_000_000, fixed=True
    )


@dataclass
class RestorationConfig:
    degradation: str = setting(
        "sr_interp",
        "What is undone: resizing, the mean of blocks, only noise, or Real-ESRGAN's blur, noise and JPEG.",
        choices=("sr_interp", "sr_avp", "noise", "realsr"),
        fixed=True,
    )
    mode: str = setting("bicubic", "The filter of `sr_interp`.", choices=("bicubic", "bilinear", "nearest"), fixed=True)
    scale_factor: int = setting(4, "How many times larger the sides get.", minimum=1, maximum=16, fixed=True)
    sigma_y: float = setting(0.0, "Noise in the small image, whose values span -1 to 1.", minimum=0, fixed=True)
    sigma_pertubation: float = setting(
        0.2, "Noise at the start of the flow; 1 starts from noise alone.", minimum=0, maximum=1, fixed=True
    )
    calc_LPIPS: bool = setting(False, "Also measure LPIPS, which needs AlexNet's weights.")

    @property
    def scale(self) -> int:
        return 1 if self.degradation == "noise" else self.scale_factor


@dataclass
class FlowConfig:
    use_cond: bool = setting(True, "Show the network the enlarged image at every time.", fixed=True)
    flow_t_schedule: str = setting(
        "uniform", "Training times: uniform, t0, t1, t0t1, a whole number of even steps, or one time such as 0.5."
    )
    T: float = setting(1.0, "The time of the clean end.", minimum=0, maximum=1, fixed=True)
    eps: float = setting(0.001, "The time of the degraded end.", minimum=1e-6, maximum=1, fixed=True)
    distilled: bool = setting(False, "The model is a one-step student. `distill.teacher` turns this on.", fixed=True)


@dataclass
class LossConfig:
    type: str = setting("l1", "l1, l2, pseudo_huber, pseudo_huber_KAPPA, or with VGG-16 lpips, lpips+l1 or lpips+l2.")
    weight_schedule: str = setting(
        "uniform",
        "The weight of each time.",
        choices=("uniform", "snr", "snr_inv", "snr+1", "karras", "truncated-snr", "1mt"),
    )
    reduce_mean: bool = setting(True, "Take the mean over an image, and not half the sum.")


@dataclass
class DistillConfig:
    teacher: str | None = setting(
        None, "Train a one-step student of this run or file of weights. It is read only once.", fixed=True
    )
    step: WantedStep = setting(
        None, "That run's checkpoint or snapshot, or `best`; null takes the newest.", minimum=0, fixed=True
    )
    t_min: float = setting(
        0.01, "The student's first time, at which it is tied to the teacher.", minimum=1e-6, maximum=1
    )
    t_max: float = setting(0.99, "The student's last time.", minimum=0, maximum=1)
    t_step: float = setting(0.05, "How far the teacher carries the student's state in a pass.", minimum=1e-6, maximum=1)
    teacher_solver: str = setting("rk2", "How it does so.", choices=("rk2", "euler"))
    rk2_r: float = setting(0.5, "Where in that step `rk2` looks ahead.", minimum=0.001, maximum=1)
    lambda_distil: float = setting(1.0, "Weight of the term that makes the student follow that step.", minimum=0)
    lambda_align: float = setting(0.01, "Weight of the term that aligns the two models' clean images.", minimum=0)
    lambda_boundary: float = setting(0.1, "Weight of the tie at `distill.t_min`.", minimum=0)


@dataclass
class WarmStartConfig(InitConfig):
    name: str | None = setting(
        None,
        "The published file that a preset begins from; on a cluster `init.path` defaults to <bucket>/weights/<name>.",
    )

    def advice(self, key: str) -> str | None:
        if self.name is None:
            return None
        return (
            f"Download {self.name}{_PUBLISHERS.get(self.name, '')} and add init.path=PATH, "
            "or train from scratch with init.name=null."
        )


@dataclass
class FlowSrDataConfig(DataConfig):
    builtin: str | None = setting(
        None, "What to train on without `data.path`: bundled photographs, or stripes.", choices=("photos", "stripes")
    )
    val_path: str | None = setting(None, "Images to validate on, in place of those held out of `data.path`.")
    image_size: int = setting(256, "Side of the training crops.", minimum=1, maximum=4096)
    val_img_size: int = setting(256, "Side of the validation crops.", minimum=SMALLEST_SCORED, maximum=4096)
    resize_size: int = setting(0, "Preparing resizes the short side to this; 0 is off.", minimum=0, maximum=4096)
    random_crop: bool = setting(True, "Train on random crops, and not on the middle.")
    random_crop_val: bool = setting(False, "Validate on crops that are random but always the same.")
    use_aug: bool = setting(True, "Mirror half of the crops, and turn 6% upside down.")
    swap_colours: bool = setting(
        False, "Shuffle each crop's channels, so that a few images teach no favourite colours."
    )


@dataclass
class FlowSrSampleConfig(SampleConfig):
    input: str | None = setting(None, "An image, folder or archive to upscale; null degrades held-out images.")
    label: int | None = setting(
        None, "The class of `sample.input`, for a model with classes.", minimum=0, maximum=1_000_000
    )
    use_ode_sampler: str = setting(
        "rk45",
        "`one_step` has the best PSNR, and more steps add detail.",
        choices=("one_step", "euler", "heun", "midpoint", "ralston", "rk2", "rk45"),
    )
    sample_N: int = setting(8, "Steps of `euler` and of the second-order samplers.", minimum=1, maximum=10000)
    ode_tol: float = setting(1e-3, "Tolerance of `rk45`.", minimum=1e-7)
    rho: float = setting(1.0, "Second-order steps are even in time to this power.", minimum=0.01, maximum=20)
    rk2_r: float = setting(1.0, "Where in a step `rk2` looks ahead.", minimum=0.001, maximum=1)
    noise_var: float = setting(0.0, "Experimental: noise added in each step of `euler`.", minimum=0)
    one_step_t: float = setting(0.99, "For a student: near 0 favours PSNR, and near 1 realism.", minimum=0, maximum=1)
    min_size: int = setting(256, "A result with more pixels than this squared is made in tiles.", minimum=1)
    refield: int = setting(32, "Tiles overlap by up to this on each side.", minimum=1, maximum=65536)


@dataclass
class FlowSrConfig(Config):
    init: WarmStartConfig = field(default_factory=WarmStartConfig)
    ema: EmaConfig = field(default_factory=lambda: EmaConfig(decay=0.9999, first_update=1))
    data: FlowSrDataConfig = field(default_factory=FlowSrDataConfig)
    sample: FlowSrSampleConfig = field(default_factory=FlowSrSampleConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    ir: RestorationConfig = field(default_factory=RestorationConfig)
    fm_model: FlowConfig = field(default_factory=FlowConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    lpips: LpipsConfig = field(default_factory=LpipsConfig)

    def __post_init__(self) -> None:
        if self.distill.teacher:
            self.fm_model = replace(self.fm_model, distilled=True)

    @property
    def is_unconditional(self) -> bool:
        return self.ir.sigma_pertubation == 1 and not self.fm_model.use_cond

    def check(self) -> None:
        super().check()
        self.model.check_unet(self.model.img_size)
        is_real = self.ir.degradation == "realsr"
        if is_real and self.ir.sigma_y:
            raise UserError("ir.degradation=realsr adds noise of its own. Set ir.sigma_y=0.")
        if self.ir.scale == 1 and not (self.ir.sigma_y or is_real or self.is_unconditional):
            raise UserError("Nothing degrades the images. Set ir.sigma_y, or use ir.scale_factor=2 with sr_interp.")
        if self.ir.calc_LPIPS and self.data.val_img_size < SMALLEST_SIDE["alex"]:
            raise UserError(f"ir.calc_LPIPS needs a data.val_img_size of {SMALLEST_SIDE['alex']} or more. Raise it.")
        if not re.fullmatch(r"(lpips\+)?l[12]|lpips|pseudo_huber(_(?=.*[1-9])\d*\.?\d+(e-?\d)?)?", self.loss.type):
            raise UserError(
                f"loss.type={self.loss.type[:80]!r} is unknown. Choose from l1, l2, pseudo_huber, pseudo_huber_0.5 "
                "(or another positive number), lpips, lpips+l1 and lpips+l2."
            )
        self._check_times()
        self._check_sampler()
        self._check_student()

    def _check_times(self) -> None:
        flow = self.fm_model
        if flow.eps >= flow.T:
            raise UserError(f"fm_model.eps={flow.eps:g} must be below fm_model.T={flow.T:g}.")
        name = flow.flow_t_schedule
        is_one_time = bool(re.fullmatch(r"[01]?\.[0-9]+|[01]\.", name)) and float(name) <= flow.T
        if not (name in _NAMED_TIMES or is_one_time or re.fullmatch(r"[1-9][0-9]{0,8}", name)):
            raise UserError(
                f"fm_model.flow_t_schedule={name[:80]!r} is unknown. Choose from {', '.join(_NAMED_TIMES)}, "
                f"a number of steps such as 4, or one time up to {flow.T:g} such as 0.5."
            )
        if is_one_time and float(name) < flow.eps:
            raise UserError(f"fm_model.flow_t_schedule={name} is before fm_model.eps. For that end, use t0.")

    def _check_sampler(self) -> None:
        sample, classes = self.sample, self.model.num_classes
        if sample.noise_var and sample.use_ode_sampler != "euler":
            raise UserError("Only sample.use_ode_sampler=euler adds noise. Choose it, or set sample.noise_var=0.")
        # The first step multiplies the image by 1 - noise_var^2 / (eps N).
        if sample.noise_var > (most := (self.fm_model.eps * sample.sample_N) ** 0.5):
            raise UserError(
                f"sample.noise_var={sample.noise_var:g} would blow up the first step. "
                f"Keep it below {most:.3g}, or raise sample.sample_N."
            )
        if sample.label is not None and sample.label >= (classes or 0):
            raise UserError(f"sample.label={sample.label}, but the model has {classes or 'no'} classes. Correct it.")

    def _check_student(self) -> None:
        distill = self.distill
        if distill.t_min >= distill.t_max:
            raise UserError(f"distill.t_min={distill.t_min:g} must be below distill.t_max={distill.t_max:g}.")
        if distill.step is not None and distill.teacher is None:
            raise UserError("distill.step needs a run to take the step from. Add distill.teacher=RUN.")
        if distill.teacher and self.loss.type.startswith("lpips"):
            raise UserError("A student matches velocities, which LPIPS cannot compare. Set loss.type=l2.")

    def check_trainable(self) -> None:
        if self.fm_model.distilled and self.distill.teacher is None:
            raise UserError(
                "A distilled student trains only with its teacher. Add distill.teacher=RUN, or a file of weights, to "
                "the command that begins or imports the run."
            )

    def check_world_size(self, ranks: int) -> None:
        # This hook runs before training is submitted, but not before sampling.
        self.check_trainable()
        super().check_world_size(ranks)

    def inputs(self) -> dict[str, str | None]:
        data = super().inputs() if self.data.builtin else {"data.path": self.data.path}
        if self.data.val_path:
            data["data.val_path"] = self.data.val_path
        needs = {"alex": self.ir.calc_LPIPS, "vgg": self.loss.type.startswith("lpips")}
        return data | self.lpips.inputs(*(net for net, is_needed in needs.items() if is_needed))

    def starting_inputs(self) -> dict[str, str | None]:
        if self.fm_model.distilled:
            return super().starting_inputs() | {"distill.teacher": self.distill.teacher}
        return {"init.path": self.init.path} if self.init.name else super().starting_inputs()

    def use_bucket(self, bucket: str) -> None:
        self.lpips.use_bucket(bucket)
        if self.init.name and not (self.init.path or self.fm_model.distilled):
            self.init.path = f"{bucket}/weights/{self.init.name}"
