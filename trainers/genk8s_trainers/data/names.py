"""What the names of files and folders say: their words, the split that they name, and the series of a shard."""

import re
import unicodedata
from typing import NamedTuple

TRAIN, HELD_OUT = "train", "held_out"
UNLABELLED = "unlabelled"
"""The third part of a competition's data, whose answers are not given."""

IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "photos", "pictures", "jpeg"})
_FILLERS = IMAGE_WORDS | {"data", "dataset", "set", "split", "public", "private", "part", "shard", "chunk", "batch"}
_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "test", "testing"), HELD_OUT),
    **dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), HELD_OUT),
    **dict.fromkeys(("pred", "predict", "prediction", "unlabeled", "unlabelled"), UNLABELLED),
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|\d+")
_TWO_WORDS = re.compile(
    r"(?i)(?<![a-z])((?:hold|held)[-_ ]out|train[-_ ]val|(?:low|high|hi)[-_ ]res(?:olution)?)(?![a-z])"
)
_RUN_TOGETHER = re.compile(rf"(?i)(?<![a-z])({'|'.join(_SPLITS)})({'|'.join(sorted(_FILLERS))})(?![a-z])")
_NUMBERED = re.compile(r"(.*?)([-_. ]?)(\d+)(-of-\d+.*)?")
_DESCRIPTION = re.compile(r"metadata([-_.].*)?\.(jsonl|csv|tsv|parquet)|(classnames|class_names|classes)\.txt")


class SplitName(NamedTuple):
    split: str
    rest: str
    """The other words that tell something, as `seg` does in `seg_train_2017`."""


def normal_name(name: str) -> str:
    """One spelling of a name: macOS, for one, stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name.encode(errors="backslashreplace").decode())


def words_of(name: str) -> list[str]:
    name = _TWO_WORDS.sub(lambda found: re.sub(r"[-_ ]", "", found[0].lower()), name)
    return _WORD.findall(_RUN_TOGETHER.sub(r"\1_\2", name))


def telling_words(name: str) -> list[str]:
    return [word for word in words_of(name) if not word.isdecimal() and word.lower() not in _FILLERS]


def split_named(name: str) -> SplitName | None:
    words = telling_words(name)
    splits = {_SPLITS[word.lower()] for word in words if word.lower() in _SPLITS}
    if len(splits) != 1:
        return None
    return SplitName(splits.pop(), "_".join(word for word in words if word.lower() not in _SPLITS))


def series_of(stem: str) -> str | None:
    """A shard's name without its number, such as `train` for `train-000012`, or None if it is not named like one.

    ImageNet's `n01440764`, MNIST's `7` and `class_007` are classes.
    """
    if not (found := _NUMBERED.fullmatch(stem)):
        return None
    series, separator, number, total = found.groups()
    if not series:
        return "" if len(number) >= 4 else None
    if words_of(series) and not telling_words(series):
        return ""
    is_class = series.lower().endswith(("class", "label", "category"))
    return series if total or (separator and len(number) >= 3 and not is_class) else None


def is_description(name: str) -> bool:
    """Whether a file is named like a table of images' labels and captions, or like a list of class names."""
    return bool(_DESCRIPTION.fullmatch(name.rpartition("/")[2].lower()))
