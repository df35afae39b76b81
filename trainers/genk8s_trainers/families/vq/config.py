"""The tokenizer's settings. Those of the model keep the original's names."""

from dataclasses import dataclass, field

from genk8s_trainers.config import Config, DataConfig, SampleConfig, setting
from genk8s_trainers.config.lpips import NETS, SMALLEST_SIDE, LpipsConfig
from genk8s_trainers.errors import UserError


@dataclass
class ModelConfig:
    ch: int = setting(128, "Width of the first level, a multiple of 32.", minimum=32, maximum=8192, fixed=True)
    encoder_ch_mult: list[int] = setting(
        [1, 1, 2, 2, 4],
        "Each level's width over `ch`. Every level but the last halves the sides.",
        minimum=1,
        maximum=64,
        fixed=True,
    )
    decoder_ch_mult: list[int] = setting(
        [1, 1, 2, 2, 4], "The same for the decoder.", minimum=1, maximum=64, fixed=True
    )
    z_channels: int = setting(
        256, "Width at which the encoder ends and the decoder begins.", minimum=1, maximum=65536, fixed=True
    )
    codebook_size: int = setting(16384, "Distinct codes.", minimum=2, maximum=2**22, fixed=True)
    codebook_embed_dim: int = setting(8, "Width of a code's vector.", minimum=1, maximum=65536, fixed=True)
    codebook_l2_norm: bool = setting(True, "Compare vectors at unit length, which keeps more codes in use.", fixed=True)
    commit_loss_beta: float = setting(0.25, "Weight of the term that pulls the encoder to its codes.", minimum=0)
    entropy_loss_ratio: float = setting(0.0, "Weight of the term that spreads a batch over the codes.", minimum=0)
    dropout_p: float = setting(0.0, "Dropout in the residual blocks.", minimum=0, maximum=0.99)


@dataclass
class LossConfig:
    lpips_weight: float = setting(0.0, "Weight of LPIPS, which needs its files; LlamaGen has 1.", minimum=0)
    lpips_net: str = setting("vgg", "The trunk of LPIPS.", choices=NETS)


@dataclass
class AdversarialConfig:
    enabled: bool = setting(False, "Train a patch discriminator, and the tokenizer against it.", fixed=True)
    weight: float = setting(0.5, "Weight of both sides' terms.", minimum=0)
    start: int = setting(20000, "Updates before which both terms are zero.", minimum=0)
    width: int = setting(64, "Width of the discriminator's first layer.", minimum=1, maximum=4096, fixed=True)
    layers: int = setting(3, "How often the discriminator halves the sides.", minimum=1, maximum=8, fixed=True)


@dataclass
class ReseedConfig:
    enabled: bool = setting(False, "Move codes that have fallen out of use to outputs of the encoder.", fixed=True)
    patience: float = setting(
        20.0, "A code is out of use when an even share would have chosen it this often, and nothing has.", minimum=1
    )


@dataclass
class VqDataConfig(DataConfig):
    builtin: str | None = setting(
        None, "What to train on without `data.path`: crops of two photos, or stripes.", choices=("photos", "stripes")
    )
    image_size: int = setting(256, "Side of the training crops.", minimum=1, maximum=4096)
    crop_range: float = setting(
        1.25, "A crop is cut from the image at 1 to this many times `image_size`.", minimum=1, maximum=16
    )


@dataclass
class VqSampleConfig(SampleConfig):
    input: str | None = setting(None, "An image, folder or archive to reconstruct; null takes the run's data.")


@dataclass
class VqConfig(Config):
    data: VqDataConfig = field(default_factory=VqDataConfig)
    sample: VqSampleConfig = field(default_factory=VqSampleConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    adversarial: AdversarialConfig = field(default_factory=AdversarialConfig)
    reseed: ReseedConfig = field(default_factory=ReseedConfig)
    lpips: LpipsConfig = field(default_factory=LpipsConfig)

    def check(self) -> None:
        super().check()
        model = self.model
        if model.ch % 32:
            raise UserError(f"model.ch={model.ch} must be a multiple of 32.")
        if not 0 < len(model.encoder_ch_mult) == len(model.decoder_ch_mult):
            raise UserError("model.encoder_ch_mult and model.decoder_ch_mult must have one length, of at least 1.")
        if self.data.image_size % (stride := 2 ** (len(model.encoder_ch_mult) - 1)):
            raise UserError(f"data.image_size={self.data.image_size} must be a multiple of the stride, {stride}.")
        if self.loss.lpips_weight and self.data.image_size < (side := SMALLEST_SIDE[self.loss.lpips_net]):
            raise UserError(f"LPIPS with {self.loss.lpips_net} needs a data.image_size of {side} or more.")
        if self.adversarial.enabled and self.data.image_size < (side := 3 * 2**self.adversarial.layers):
            raise UserError(
                f"The discriminator needs a data.image_size of {side} or more, or fewer adversarial.layers."
            )

    def inputs(self) -> dict[str, str | None]:
        inputs = super().inputs() if self.data.builtin else {"data.path": self.data.path}
        return inputs | (self.lpips.inputs(self.loss.lpips_net) if self.loss.lpips_weight else {})

    def use_bucket(self, bucket: str) -> None:
        self.lpips.use_bucket(bucket)
