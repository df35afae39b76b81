"""The settings of the ebm family."""

from dataclasses import dataclass, field
from operator import attrgetter

from genk8s_trainers.config import Config, DataConfig, setting
from genk8s_trainers.config.schema import PreviewConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.ebm.sample_config import EbmSampleConfig
from genk8s_trainers.families.ebm.schedule import kept_levels
from genk8s_trainers.networks.guided_unet_config import GROUPS, GuidedUNetConfig

FORMS = ("epsilon", "energy_dae", "energy_l2")
LABEL_SIZES = {"none": 0, "class": 1, "position": 1, "attributes": 3, "relation": 6}
"""How many numbers `model.num_classes` has for each encoder."""
MOST_CLASSES = 100_000
PLANE_TASKS = {"product": ("ring", "bar"), "mixture": ("left", "right"), "negation": ("square", "centre")}
PLANE_FACTORS = PLANE_TASKS | {name: (name,) for pair in PLANE_TASKS.values() for name in pair}
"""The built-in 2D data: a task's two densities, or one alone."""


@dataclass
class MlpConfig:
    n_layers: int = setting(4, "Residual blocks of the network for 2D points.", minimum=1, maximum=1024, fixed=True)
    h_dim: int = setting(128, "Their width.", minimum=2, maximum=65536, fixed=True)
    emb_dim: int = setting(32, "Width of a level's embedding.", minimum=1, maximum=65536, fixed=True)
    widen: int = setting(2, "A block's inner width over `h_dim`.", minimum=1, maximum=64, fixed=True)


@dataclass
class ModelConfig(GuidedUNetConfig):
    network: str = setting(
        "unet", "A UNet for images, or an MLP for each 2D density.", choices=("unet", "mlp"), fixed=True
    )
    form: str = setting(
        "energy_dae",
        "The network's output f is the noise, or the noise is the gradient of an energy: |x - f|^2 or |f|^2.",
        choices=FORMS,
        fixed=True,
    )
    energy_scale: float = setting(0.5, "The factor before that squared norm.", minimum=1e-6, fixed=True)
    learn_sigma: bool = setting(False, "Also learn the reverse step's variance; `epsilon` images only.", fixed=True)
    upscale_factor: int | None = setting(
        None, "Train an upsampler: the network also sees the image shrunk by this.", minimum=2, maximum=64, fixed=True
    )
    label_encoder: str = setting(
        "class",
        "A label is one class, real numbers, 3 attributes, or two objects of 5 attributes and their relation.",
        choices=tuple(LABEL_SIZES),
        fixed=True,
    )
    num_classes: list[int] = setting(
        [],
        "The values of each kind of attribute, or how many numbers a position has; empty takes the data's.",
        minimum=1,
        maximum=MOST_CLASSES,
        fixed=True,
    )
    label_dropout: float = setting(
        0.05, "Share of labels that training hides, which guidance and composition need.", minimum=0.001, maximum=0.99
    )
    mlp: MlpConfig = field(default_factory=MlpConfig)

    def check(self, image_size: int) -> None:
        if self.learn_sigma and (self.form != "epsilon" or self.network == "mlp"):
            raise UserError("model.learn_sigma needs model.form=epsilon and a UNet. Change those, or turn it off.")
        if self.upscale_factor and (self.form != "epsilon" or self.network == "mlp"):
            raise UserError("model.upscale_factor needs model.form=epsilon and a UNet. Change those, or leave it out.")
        if self.upscale_factor and image_size % self.upscale_factor:
            raise UserError(f"data.image_size={image_size} must be a multiple of model.upscale_factor.")
        if self.network == "mlp":
            return
        self.check_unet(image_size)
        if self.use_group_norm and not self.use_scale_shift_norm and set(self.widths(image_size)) == {GROUPS}:
            raise UserError(
                f"At a width of {GROUPS}, group norm erases the level and the label that are added before it. "
                "Set model.use_scale_shift_norm=true, or raise model.num_channels."
            )
        if len(self.num_classes) not in (0, wanted := LABEL_SIZES[self.label_encoder]):
            raise UserError(
                f"model.label_encoder={self.label_encoder} takes {wanted} numbers in model.num_classes, not "
                f"{len(self.num_classes)}. Correct it, or set it to []."
            )
        if self.label_encoder == "relation" and self.num_channels % 3:
            raise UserError("model.label_encoder=relation needs model.num_channels to be a multiple of 3, such as 96.")


@dataclass
class DiffusionConfig:
    noise_schedule: str = setting(
        "squaredcos_cap_v2", "How the noise grows.", choices=("linear", "squaredcos_cap_v2"), fixed=True
    )
    steps: int = setting(1000, "Levels of noise in training.", minimum=2, maximum=100_000, fixed=True)


@dataclass
class EbmDataConfig(DataConfig):
    builtin: str | None = setting(
        None,
        "What to train on without `data.path`: made-up images, a 2D task's two densities, or one of them.",
        choices=("shapes", "stripes", *PLANE_FACTORS),
    )
    image_size: int = setting(64, "Side to which images are resized and cropped.", minimum=2, maximum=1024, fixed=True)
    class_names: list[str] = setting([], "Names for the numbered classes of an .npz or of imported weights.")


@dataclass
class EbmPreviewConfig(PreviewConfig):
    guidance: float | None = setting(None, "The guidance of previews; null takes `sample.guidance`.", minimum=0)


@dataclass
class EbmConfig(Config):
    data: EbmDataConfig = field(default_factory=EbmDataConfig)
    preview: EbmPreviewConfig = field(default_factory=EbmPreviewConfig)
    sample: EbmSampleConfig = field(default_factory=EbmSampleConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    diffusion: DiffusionConfig = field(default_factory=DiffusionConfig)

    @property
    def is_plane(self) -> bool:
        return self.model.network == "mlp"

    def check(self) -> None:
        super().check()
        if self.sample.input is not None and not self.model.upscale_factor:
            raise UserError("ebm takes no input unless it is an upsampler. Leave out --input and sample.input.")
        model, diffusion = self.model, self.diffusion
        if diffusion.noise_schedule == "linear" and diffusion.steps <= 20:
            raise UserError(
                "The linear schedule needs diffusion.steps over 20. Raise it; sample.respacing takes fewer."
            )
        if self.is_plane and (self.data.path or self.data.builtin not in PLANE_FACTORS):
            raise UserError("These settings train on built-in 2D points. For images, add --preset shapes or blender64.")
        if not self.is_plane and self.data.builtin in PLANE_FACTORS:
            raise UserError(f"data.builtin={self.data.builtin} is 2D points, which need an MLP. Add --preset demo.")
        model.check(self.data.image_size)
        if model.use_checkpoint and self.train.compile and model.form != "epsilon":
            raise UserError("An energy cannot be compiled with model.use_checkpoint. Lower train.micro_batch instead.")
        kept_levels(diffusion.steps, self.sample.chosen_respacing(diffusion.steps))
        self.sample.check()
        self._check_energy(self, "this run")

    def check_companion(self, other: Config, name: str) -> None:
        assert isinstance(other, EbmConfig)
        shape = ["model.network", "model.upscale_factor", *([] if self.is_plane else ["data.image_size"])]
        for key in (*shape, "diffusion.noise_schedule", "diffusion.steps"):
            if (theirs := attrgetter(key)(other)) != (ours := attrgetter(key)(self)):
                raise UserError(
                    f"{name} has {key}={theirs}, but the first run has {ours}. "
                    "Runs compose only with one shape and one schedule; train one of them again."
                )
        self._check_energy(other, name)

    def _check_energy(self, run: "EbmConfig", name: str) -> None:
        if run.model.form != "epsilon":
            return
        lacks = f"needs an energy, and {name} has model.form=epsilon"
        if self.sample.sampler in ("mala", "hmc"):
            raise UserError(f"sample.sampler={self.sample.sampler} {lacks}. Use ula or uhmc, or train an energy form.")
        if self.sample.operation == "mixture" and self.sample.mixture_sharpness:
            raise UserError(f"sample.mixture_sharpness {lacks}. Set it to null, or train an energy form.")

    def inputs(self) -> dict[str, str | None]:
        return super().inputs() if self.data.builtin else {"data.path": self.data.path}
