"""The data settings: how a user's files are read, how values are scaled, and the synthetic distributions."""

from dataclasses import dataclass, field

from genk8s_trainers.config import DataConfig, setting
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.text import UTF8

BUILTINS = ("digits", "poisson", "nbinom", "bnb", "dbeta", "gamma", "beta", "fcauchy", "fstudent", "cat", "norm")
ROW_LAYOUTS = ("table", "texts", "20news", "nips", "words", "movielens")
IMAGE_LAYOUTS = ("pictures", "mnist", "cifar10", "celeba", "dsprites")
SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
MARKS = {"dot": ".", "comma": ","}

PUBLISHED_IMAGES = {"mnist": (1, 32, 32), "cifar10": (3, 32, 32), "celeba": (3, 64, 64), "dsprites": (1, 64, 64)}
# The original's signal levels for `data.out_type` `0-1` and `norm`. Its published weights were trained with them.
_PUBLISHED_STATS = {"mnist": (0.1307, 0.9136), "cifar10": (0.4734, 0.4235), "celeba": (0.4424, 0.4682)}


@dataclass
class TableConfig:
    separator: str | None = setting(None, "Between a text table's cells; null finds out.", choices=tuple(SEPARATORS))
    decimal: str | None = setting(None, "Its decimal mark; null finds out.", choices=tuple(MARKS))
    header: bool | None = setting(None, "Whether its first full row names the columns; null finds out.")
    sheet: str | None = setting(None, "The sheet to read, if a workbook has several.")
    ignore: list[str] = setting([], "Columns to leave out, by name.")
    keep: list[str] = setting([], "Columns to train on although they look like ids, dates or text.")


@dataclass
class TextConfig:
    column: str | None = setting(None, "The column of a table that holds a document in each row.")
    min_df: float | None = setting(
        None,
        "Fewest documents with a word, or below 1 their share. Null is 2; 0.001 for 20news, 50 for nips.",
        minimum=0,
    )
    max_df: float = setting(0.8, "Greatest share of documents with a word.", minimum=0, maximum=1)
    max_words: int = setting(65536, "Most words kept, by frequency.", minimum=1, maximum=1_000_000)
    stop_words: bool = setting(True, "Leave out English stop words.")


@dataclass
class SmoothConfig:
    bandwidth: float = setting(0.0, "Size of noise added to training values, for images on 0..255.", minimum=0)
    type: str = setting("uniform", "That noise: uniform on -1..1, or standard normal.", choices=("uniform", "gaussian"))
    clip_range: list[float] = setting([], "The least and greatest value after it; empty is no limit.")
    boundary: str = setting("trunc", "What happens past those: cut off, or mirrored.", choices=("trunc", "reflect"))


@dataclass
class SyntheticConfig:
    size: int = setting(100_000, "Values drawn.", minimum=1, maximum=100_000_000)
    seed: int = setting(1234, "Decides the values.", minimum=0, maximum=2**31)
    mus: list[float] = setting([1.0, 100.0], "`poisson`: the components' means.", minimum=0, maximum=1e15)
    ns: list[float] = setting([1.0, 10.0], "`nbinom`: the components' successes.", minimum=1e-9, maximum=1e9)
    ps: list[float] = setting([0.9, 0.1], "`nbinom`: their chances of success.", minimum=1e-9, maximum=1)
    mix_coefs: list[float] = setting([], "Weights of components, or of `cat`'s classes; empty is the usual.", minimum=0)
    a: float | None = setting(None, "First shape of `bnb`, `beta`, `dbeta`, `gamma`; null is the usual.", minimum=1e-9)
    b: float | None = setting(None, "Their second shape, or `gamma`'s rate; null is the usual.", minimum=1e-9)
    n: int = setting(1, "`bnb`: successes.", minimum=1, maximum=10**9)
    k: int = setting(10, "`dbeta`: the greatest value.", minimum=1, maximum=10**9)
    c: float = setting(0.0, "`fcauchy`: the centre before folding.", minimum=0)
    df: float = setting(2.0, "`fstudent`: degrees of freedom.", minimum=1e-9)
    loc: float = setting(0.0, "`norm`: the mean.")
    scale: float = setting(1.0, "`norm`: the deviation.", minimum=1e-9)

    def weights(self, name: str) -> list[float]:
        usual = {"poisson": [0.9, 0.1], "nbinom": [0.75, 0.25], "cat": [1.0, 3, 1, 5, 0, 0, 10, 3, 0, 1, 0]}
        weights = self.mix_coefs or usual[name]
        sizes = {"poisson": [len(self.mus)], "nbinom": [len(self.ns), len(self.ps)], "cat": []}[name]
        if not sum(weights) or any(size != len(weights) for size in sizes):
            raise UserError(f"data.synthetic.mix_coefs must hold a weight for each component of {name}, not all 0.")
        return [weight / sum(weights) for weight in weights]


@dataclass
class JumpDataConfig(DataConfig):
    builtin: str | None = setting(
        None, "What to train on without `data.path`: pixel counts of digits, or a distribution.", choices=BUILTINS
    )
    layout: str | None = setting(
        None, "What the files at `data.path` are; null finds out.", choices=ROW_LAYOUTS + IMAGE_LAYOUTS
    )
    encoding: str = setting(UTF8, "The encoding of text tables and texts, such as cp1252, cp1251 or utf-16.")
    table: TableConfig = field(default_factory=TableConfig)
    text: TextConfig = field(default_factory=TextConfig)
    synthetic: SyntheticConfig = field(default_factory=SyntheticConfig)
    smooth: SmoothConfig = field(default_factory=SmoothConfig)
    tf_idf: bool = setting(False, "Train on TF-IDF weights, not on counts.", fixed=True)
    binary: bool = setting(False, "Train on whether a value is above 0, such as whether a film was rated.", fixed=True)
    rescale: bool = setting(
        False, "Measure each column in its own typical value, so that no unit matters. Bits ignore it.", fixed=True
    )
    image_size: int = setting(32, "Side to which your own images are cropped.", minimum=1, maximum=1024)
    out_type: str = setting(
        "0-1", "The scale of pixels: 0..1, -1..1 or 0..255.", choices=("0-1", "norm", "raw"), fixed=True
    )
    hflip: bool | None = setting(None, "Mirror half of the images; null does so for CIFAR-10 and CelebA.")

    @property
    def chosen_builtin(self) -> str | None:
        return self.builtin if self.path is None else None

    def published_stat(self, name: str | None) -> float | None:
        """Return the constant that the original uses as the mean of this image data set, if it has one."""
        if name not in PUBLISHED_IMAGES:
            return None
        return 1.0 if self.out_type == "raw" else _PUBLISHED_STATS.get(name, (1.0, 1.0))[self.out_type == "norm"]

    def check(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise UserError(f"Unknown data.encoding {self.encoding[:40]!r}. Give one such as cp1252.") from None
        limits = self.smooth.clip_range
        if limits and (len(limits) != 2 or limits[0] >= limits[1]):
            raise UserError("data.smooth.clip_range must be a least and a greater value, such as [0, 255].")
        if self.chosen_builtin in ("poisson", "nbinom", "cat"):
            self.synthetic.weights(self.chosen_builtin)
