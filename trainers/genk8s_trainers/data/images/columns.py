"""Taking labels, captions and splits from named values: a Parquet file's columns, a metadata file's, or JSON keys."""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from genk8s_trainers.data.images.entries import Entry
from genk8s_trainers.data.names import normal_name, split_named, words_of
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.utils.formatting import quoted, some_of

MAX_CLASSES = 100_000

_CLASS_NAMES = ("class_name", "classname", "label_name", "label_text", "category_name")
_LABELS = ("label", "labels", "cls", "class", "class_id", "label_id", "class_label", "category", *_CLASS_NAMES)
_CAPTIONS = ("caption", "text", "captions", "txt", "prompt", "description")
_MEASURES = frozenset(
    [
        "bbox",
        "confidence",
        "count",
        "embedding",
        "embeddings",
        "ids",
        "len",
        "length",
        "prob",
        "score",
        "similarity",
        "tokens",
    ]
)
"""With one of these words, a column like `text_length` is about a caption or a label, and is not one."""
_MISSING = frozenset({"", "nan", "inf", "null", "n/a", "#n/a"})
_WHOLE_NUMBER = re.compile(r"-?\d{1,18}(\.0*)?", re.ASCII)


@dataclasses.dataclass
class Reading:
    """What the readers of one set of images share."""

    source: Source
    needs_classes: bool
    """Without this, labels that are unclear are no reason to refuse the set."""
    declared: dict[str, None] = dataclasses.field(default_factory=dict)
    """The class names that the source lists, in its order."""
    names: dict[int, str] = dataclasses.field(default_factory=dict)
    """The name that the source gives beside a class's number."""

    @property
    def takes_labels(self) -> bool:
        """`data.class_depth` says that the folders are the classes."""
        return self.source.settings.class_depth is None


@dataclasses.dataclass
class Columns:
    reading: Reading
    where: str
    label: str | None
    class_name: str | None
    caption: str | None
    split: str | None
    names: Sequence[str] = ()

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.label, self.class_name, self.caption, self.split))))

    def describe(self, entry: Entry, row: Mapping[Any, Any]) -> None:
        if self.label:
            entry.is_described, entry.label = True, self._label(row.get(self.label))
            name = row.get(self.class_name) if self.class_name else None
            if isinstance(entry.label, int) and isinstance(name, str) and name.strip():
                self.reading.names[entry.label] = name.strip()
        if self.caption and entry.caption is None:
            entry.caption = functools.partial(caption_of, row.get(self.caption))
        if self.split and (value := str(row.get(self.split) or "").strip()):
            if (named := _split_named(value)) is None:
                raise UserError(
                    f"{self.where} has the split {quoted(value)}. Call it train, val or test, or rename the column."
                )
            entry.split, entry.split_folder = named.split, value

    def _label(self, value: Any) -> int | str | None:
        if isinstance(value, list) and len(value) <= 1:
            value = value[0] if value else None
        if isinstance(value, list | dict | bytes) or (isinstance(value, float) and value % 1 > 0):
            if not self.reading.needs_classes:
                return None
            raise UserError(
                f"{self.where} has the {self.label} {quoted(value)}, which is not one class. "
                "Name another column with data.label_column, or set data.class_depth=0 for no classes."
            )
        return named_label(label_of(value), self.names, self.where)


_split_named = functools.lru_cache(maxsize=64)(split_named)


def columns_of(
    reading: Reading, where: str, found: Collection[str], classes: Mapping[str, Sequence[str]] | None = None
) -> Columns:
    """Choose among the columns `found`. `classes` has the class names of those that are declared as labels."""
    settings, classes = reading.source.settings, classes or {}
    label = caption = None
    if reading.takes_labels or settings.label_column:
        likely = list(classes) or [name for name in found if _has_word(name, {"label", "class"})]
        label = chosen(where, "label", settings.label_column, found, _LABELS, likely, reading.needs_classes)
    if settings.captions:
        likely = [name for name in found if name != label and _has_word(name, {"caption", "text", "prompt"})]
        likely = [name for name in likely if name.lower() not in _CLASS_NAMES]
        caption = chosen(where, "caption", settings.caption_column, found, _CAPTIONS, likely, is_needed=False)
    names = classes.get(label or "", ())
    reading.declared |= dict.fromkeys(names)
    class_name = _first_of(found, _CLASS_NAMES) if label and not settings.label_column else None
    return Columns(reading, where, label, class_name, caption, _first_of(found, ("split",)), names)


def chosen(
    where: str,
    role: str,
    given: str | None,
    found: Collection[str],
    usual: Sequence[str],
    likely: Sequence[str],
    is_needed: bool = True,
) -> str | None:
    """The column that the setting names, or one with a usual name, or the only likely one."""
    if given:
        if (name := given if given in found else _first_of(found, (given.lower(),))) is None:
            raise unknown("column", given, list(found), f"Correct data.{role}_column; {where} lacks it.")
        return name
    if name := _first_of(found, usual):
        return name
    if len(likely) > 1 and is_needed:
        raise UserError(
            f"{where} has several {role}s for each sample: {some_of(list(likely))}. "
            f"Choose one, as in data.{role}_column={likely[0]}."
        )
    return likely[0] if len(likely) == 1 else None


def pass_over_columns(source: Source, unused: Collection[str]) -> None:
    if unused:
        names = some_of(sorted(map(repr, unused)), 8)
        source.pass_over(f"the columns or keys {names} (see data.label_column and data.caption_column)", logging.INFO)


def label_of(value: Any) -> int | str | None:
    """A class's number or name. Test sets mark a missing label as -1."""
    text = "" if value is None else str(value).strip()
    if not _WHOLE_NUMBER.fullmatch(text):
        return None if text.lower() in _MISSING else normal_name(text)
    return None if (number := int(text.partition(".")[0])) < 0 else number


def named_label(label: int | str | None, names: Sequence[str], where: str) -> int | str | None:
    if not names or not isinstance(label, int):
        return label
    if label >= len(names):
        raise UserError(f"{where} has the label {label}, but only {len(names)} classes are named. Name all, from 0.")
    return names[label]


def distinct(names: Sequence[str]) -> list[str]:
    """A list of class names in which none repeats. ImageNet has two of "crane", which must stay two classes."""
    uses = collections.Counter(names)
    return [normal_name(name if uses[name] == 1 else f"{name} ({number})") for number, name in enumerate(names)]


def caption_of(value: Any) -> str:
    """Several captions of one image become the lines of one."""
    if isinstance(value, list):
        return "\n".join(map(caption_of, value))
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _first_of(found: Collection[str], usual: Sequence[str]) -> str | None:
    plain = {re.sub(r"[- ]", "_", name.strip().lower()): name for name in found}
    return next((plain[name] for name in usual if name in plain), None)


def _has_word(name: str, wanted: set[str]) -> bool:
    words = {word.lower() for word in words_of(name)}
    return bool(words & wanted) and not words & _MEASURES
