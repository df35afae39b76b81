"""RandAR's settings. Those of the model keep the original's names."""

import math
from dataclasses import dataclass, field

from genk8s_trainers.config import Config, DataConfig, SampleConfig, setting
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import is_hub_name

PUBLISHED_FILES = {"llamagen": "vq_ds16_c2i.pt", "maskgit": "maskgit-vqgan-imagenet-f16-256.bin"}
PUBLISHED_VOCABULARIES = {"llamagen": 16384, "maskgit": 1024}


@dataclass
class ModelConfig:
    dim: int = setting(1024, "Width of the transformer.", minimum=4, maximum=65536, fixed=True)
    n_layer: int = setting(24, "Blocks.", minimum=1, maximum=1024, fixed=True)
    n_head: int = setting(
        16, "Attention heads; each must be a multiple of 4 wide.", minimum=1, maximum=1024, fixed=True
    )
    n_kv_head: int | None = setting(
        None, "Key and value heads; null gives each head its own.", minimum=1, maximum=1024, fixed=True
    )
    multiple_of: int = setting(
        256, "The feed-forward width is rounded up to a multiple of this.", minimum=1, maximum=65536, fixed=True
    )
    ffn_dim_multiplier: float | None = setting(
        None, "Scales the feed-forward width, 8/3 of `dim`.", minimum=0.1, maximum=64, fixed=True
    )
    rope_base: float = setting(10000.0, "Base of the rotary frequencies.", minimum=1, fixed=True)
    norm_eps: float = setting(1e-5, "Epsilon of the RMS norms.", minimum=0, fixed=True)
    vocab_size: int | None = setting(
        None, "Distinct codes; null takes the data's.", minimum=1, maximum=2**22, fixed=True
    )
    block_size: int | None = setting(
        None, "Codes in an image, a square; null takes the data's.", minimum=1, maximum=2**18, fixed=True
    )
    num_classes: int | None = setting(None, "Classes; null takes the data's.", minimum=1, maximum=1_000_000, fixed=True)
    class_dropout_prob: float = setting(
        0.1, "Share of labels or captions left out, which guidance needs.", minimum=0, maximum=1, fixed=True
    )
    position_order: str = setting("random", "The order in which codes are predicted.", choices=("random", "raster"))
    initializer_range: float = setting(0.02, "Standard deviation of the first weights.", minimum=0)
    token_dropout_p: float = setting(0.1, "Dropout on the codes' embeddings.", minimum=0, maximum=0.99)
    attn_dropout_p: float = setting(0.0, "Dropout on the attention weights.", minimum=0, maximum=0.99)
    resid_dropout_p: float = setting(0.1, "Dropout after attention.", minimum=0, maximum=0.99)
    ffn_dropout_p: float = setting(0.1, "Dropout after the feed-forward layer.", minimum=0, maximum=0.99)
    drop_path_rate: float = setting(0.0, "Stochastic depth of the last block.", minimum=0, maximum=0.99)
    grad_checkpointing: bool = setting(
        False, "Compute each block twice to save memory. A lower `train.micro_batch` saves it for less."
    )

    def check(self) -> None:
        if self.dim % (4 * self.n_head):
            raise UserError(f"model.dim={self.dim} must be a multiple of 4 times model.n_head={self.n_head}.")
        if self.n_head % (self.n_kv_head or 1):
            raise UserError(f"model.n_head={self.n_head} must be a multiple of model.n_kv_head={self.n_kv_head}.")
        if self.block_size and math.isqrt(self.block_size) ** 2 != self.block_size:
            raise UserError(f"model.block_size={self.block_size} must be a square, such as 256 for 16x16 codes.")


@dataclass
class TokenizerConfig:
    path: str | None = setting(
        None, "A `vq` run, or LlamaGen's or MaskGIT's weights. Null takes the data's, or fits a k-means codebook."
    )
    step: WantedStep = setting(None, "The checkpoint of a `vq` run, or `best`; null is the newest.", minimum=0)
    name: str | None = setting(
        None, "The kind that weights and codes must be of; null takes any.", choices=tuple(PUBLISHED_FILES)
    )
    folder: str | None = setting(
        None, "Where the published weights of `tokenizer.name` are looked for; on a cluster <bucket>/weights."
    )
    codebook_l2_norm: bool = setting(True, "As LlamaGen's weights were trained, if their file does not say.")
    patch: int = setting(4, "Side of the patches of the k-means tokenizer.", minimum=1, maximum=32, fixed=True)
    codes: int = setting(128, "Entries of the k-means tokenizer's codebook.", minimum=2, maximum=4096, fixed=True)


@dataclass
class TextConfig:
    encoder: str | None = setting(
        None, "Draw from captions, through this frozen model such as T5: a hub name, a folder or an s3:// URL."
    )
    max_tokens: int = setting(120, "A caption is cut after this many of the encoder's tokens.", minimum=2, maximum=4096)
    prefix: int = setting(
        8, "The caption reaches the transformer as this many tokens.", minimum=1, maximum=512, fixed=True
    )


@dataclass
class RandarDataConfig(DataConfig):
    builtin: str | None = setting(
        None,
        "What to train on without `data.path`: MNIST digits, those in colours with captions, or made-up stripes.",
        choices=("digits", "coloured_digits", "stripes"),
    )
    image_size: int | None = setting(
        None,
        "Side to which images are cropped; null takes what the tokenizer was trained on.",
        minimum=1,
        maximum=4096,
    )
    crop: str = setting(
        "adm", "The views of an image: its middle and the mirror image, or ten windows.", choices=("adm", "ten-crop")
    )
    crop_range: float = setting(
        1.1, "`ten-crop` cuts its windows from a crop this many times as large.", minimum=1, maximum=4
    )


@dataclass
class RandarSampleConfig(SampleConfig):
    classes: list[str] = setting([], "Names or numbers of the classes to draw, in turn; empty is all of them.")
    prompts: list[str] = setting(
        [], "With `text.encoder`, the captions to draw, in turn; empty takes some of the data's."
    )
    steps: int = setting(88, "Decoding steps; -1 decodes one code a step.", minimum=-1, maximum=2**20)
    cfg_scales: list[float] = setting([1.0, 4.0], "Guidance at the first and last code, or one scale; 1 is none.")
    temperature: float = setting(1.0, "Divides the logits; 0 takes the likeliest code.", minimum=0)
    top_k: int = setting(0, "Draw from this many of the likeliest codes; 0 is all.", minimum=0, maximum=2**22)
    top_p: float = setting(1.0, "Draw from the likeliest codes that hold this much probability.", minimum=0, maximum=1)
    extrapolate: bool = setting(False, "Draw at twice the resolution that the model was trained on.")
    spatial_cfg_scales: list[float] = setting([2.5, 2.5], "When extrapolating, guidance towards the coarse image.")
    spatial_masking_ratio: float = setting(
        0.5, "Share of the coarse codes that are hidden for that guidance.", minimum=0, maximum=1
    )
    ntk_boundary: int = setting(
        2, "Rotary frequencies that extrapolation leaves unstretched.", minimum=0, maximum=65536
    )
    input: str | None = setting(None, "An image to complete, as `sample.mask`, `sample.box` and `sample.extend` say.")
    mask: str | None = setting(None, "An image of the input's shape, white or transparent where to draw anew.")
    box: list[int] = setting(
        [], "Left, top, right and bottom of a part to draw anew, in the input's pixels.", minimum=0, maximum=1_000_000
    )
    extend: list[int] = setting(
        [], "How many of the input's pixels to add left, above, right and below.", minimum=0, maximum=1_000_000
    )
    size: int | None = setting(None, "Resize the samples to this short side.", minimum=1, maximum=8192)
    npz: bool = setting(False, "Also write samples.npz, which ADM's evaluator reads.")

    def check(self) -> None:
        for key in ("box", "extend"):
            if len(getattr(self, key)) not in (0, 4):
                raise UserError(f"sample.{key} must be four numbers: left, top, right and bottom.")
        if (self.input is not None) != bool(self.mask or self.box or any(self.extend)):
            raise UserError(
                "Completing an image needs --input, and what to draw: sample.mask=FILE, sample.box=L,T,R,B or "
                "sample.extend=L,T,R,B."
            )
        if self.input and self.extrapolate:
            raise UserError("sample.extrapolate draws whole images only. Leave it out, or --input.")
        if self.steps == 0:
            raise UserError("sample.steps must be at least 1, or -1 for one code a step.")
        for key in ("cfg_scales", "spatial_cfg_scales"):
            if len(getattr(self, key)) not in (1, 2):
                raise UserError(f"sample.{key} must be one scale, or a first and a last one, such as [1, 4].")


@dataclass
class RandarConfig(Config):
    data: RandarDataConfig = field(default_factory=RandarDataConfig)
    sample: RandarSampleConfig = field(default_factory=RandarSampleConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    text: TextConfig = field(default_factory=TextConfig)

    def check(self) -> None:
        super().check()
        self.model.check()
        self.sample.check()
        if self.sample.prompts and not self.text.encoder:
            raise UserError(
                "This model draws classes, and takes no prompt. Set sample.classes, or train one with text.encoder."
            )
        if self.text.encoder and self.sample.classes:
            raise UserError("This model draws from captions, and has no classes. Give --prompt, not sample.classes.")
        if self.text.encoder and not self.data.captions:
            raise UserError("text.encoder needs the images' captions. Set data.captions=true.")

    def inputs(self) -> dict[str, str | None]:
        inputs = super().inputs() if self.data.builtin else {"data.path": self.data.path}
        if self.text.encoder and not is_hub_name(self.text.encoder):
            inputs["text.encoder"] = self.text.encoder
        return inputs | ({"tokenizer.path": self.tokenizer.path} if self.tokenizer.path else {})

    def use_bucket(self, bucket: str) -> None:
        self.tokenizer.folder = self.tokenizer.folder or f"{bucket}/weights"
