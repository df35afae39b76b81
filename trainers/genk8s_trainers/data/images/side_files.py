"""The files that share an image's name, in a folder or a WebDataset shard: `.txt`, `.cls` and `.json`."""

import collections
import dataclasses
import functools
import json
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from genk8s_trainers.data.files import BrokenItem, SourceFile, for_each, spread
from genk8s_trainers.data.images.columns import Reading, caption_of, chosen, columns_of, label_of, pass_over_columns
from genk8s_trainers.data.images.entries import Entry
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import counted, some_of
from genk8s_trainers.utils.text import decode_text

_CAPTIONS, _LABELS, _JSON = (".txt", ".caption", ".text"), (".cls", ".class", ".label"), (".json",)
SIDE_SUFFIXES = frozenset(_CAPTIONS + _LABELS + _JSON)

_PROBES = 32
_MOST_IMAGES_A_SAMPLE = 8
_BOXES = re.compile(r"(\d+( +[-+.\de]+){4,}\s*)+")


def side_files_of(images: Iterable[SourceFile], files: Iterable[SourceFile]) -> list[SourceFile]:
    if not (sides := [file for file in files if file.suffix in SIDE_SUFFIXES]):
        return []
    keys = {key for image in images for key in _keys(image)}
    return [file for file in sides if posixpath.splitext(file.name)[0] in keys]


def one_image_a_sample(entries: list[Entry], reading: Reading) -> list[Entry]:
    """Where a shard's samples have several images, such as `k.jpg` and `k.depth.png`, keep one of them."""
    members = [entry for entry in entries if entry.file.within]
    kinds = collections.Counter(_extension(entry.file) for entry in members)
    if not 1 < len(kinds) <= _MOST_IMAGES_A_SAMPLE or any(kind[:1].isdecimal() for kind in kinds):
        return entries
    samples = len({_sample_key(entry.file) for entry in members})
    if len(members) < 1.5 * samples or not any(entry.is_packed or "." in _extension(entry.file) for entry in members):
        return entries
    plain = [kind for kind in kinds if "." not in kind]
    given, likely = reading.source.settings.image_column, plain if len(plain) == 1 else sorted(kinds)
    kind = chosen(str(reading.source), "image", given, kinds, (), likely)
    others = [f"{count} .{name}" for name, count in kinds.items() if name != kind]
    reading.source.pass_over(f"the samples' further images ({some_of(others)}; see data.image_column)")
    reading.source.read_as(kind)
    return [entry for entry in entries if not entry.file.within or _extension(entry.file) == kind]


def join_side_files(files: Sequence[SourceFile], entries: Sequence[Entry], reading: Reading) -> None:
    """Labels are read now, as the classes must be known. A `.txt` is read only with its image."""
    by_suffix: dict[str, dict[str, SourceFile]] = collections.defaultdict(dict)
    for file in files:
        by_suffix[file.suffix][posixpath.splitext(file.name)[0]] = file

    def pairs(suffixes: Sequence[str]) -> list[tuple[Entry, SourceFile]]:
        sides = {key: file for suffix in reversed(suffixes) for key, file in by_suffix[suffix].items()}
        found = ((entry, _side_of(entry.file, sides)) for entry in entries if sides)
        return [(entry, file) for entry, file in found if file]

    settings = reading.source.settings
    if settings.captions and not settings.caption_column:
        _join_captions(pairs(_CAPTIONS), reading)
    labels = pairs(_LABELS) if reading.takes_labels and not settings.label_column else []
    _join_json(pairs(_JSON), dataclasses.replace(reading, needs_classes=False) if labels else reading)
    _join_labels(labels, reading)
    # A sample that lacks the label file of its neighbours has no label. Its folder or shard is not its class.
    labelled = {entry.folders for entry in entries if entry.is_described}
    for entry in entries if labelled else ():
        entry.is_described |= entry.folders in labelled


def _join_captions(pairs: Sequence[tuple[Entry, SourceFile]], reading: Reading) -> None:
    probes = for_each(_text_or_error, [file for _, file in spread(pairs, _PROBES)])
    texts = [text for text in probes if isinstance(text, str) and text]
    if texts and all(_BOXES.fullmatch(text) for text in texts):
        reading.source.pass_over(f"{counted(len(pairs), 'text file')} of bounding boxes")
        return
    for entry, file in pairs:
        entry.caption = entry.caption or functools.partial(_text, file)


def _join_labels(pairs: Sequence[tuple[Entry, SourceFile]], reading: Reading) -> None:
    for (entry, file), text in zip(pairs, for_each(_text_or_error, [file for _, file in pairs]), strict=True):
        entry.is_described = True
        if isinstance(text, BrokenItem):
            entry.break_with(str(text))
        elif "\n" in text or re.fullmatch(r"[\[(].*|\d+([ ,;]+\d+)+|\d*\.\d*[1-9]\d*", text):
            entry.break_with(f"its {file.suffix} file is not one class")
        else:
            name, entry.label = entry.label, label_of(text)
            if isinstance(name, str) and isinstance(entry.label, int):
                reading.names[entry.label] = name


def _join_json(pairs: Sequence[tuple[Entry, SourceFile]], reading: Reading) -> None:
    probes = for_each(_json_or_error, [file for _, file in spread(pairs, _PROBES)])
    if not (found := list(dict.fromkeys(key for row in probes if isinstance(row, dict) for key in row))):
        return
    columns = columns_of(reading, pairs[0][1].name, found)
    pass_over_columns(reading.source, set(found) - set(columns.used))
    if not (columns.label or columns.split):
        for entry, file in pairs if columns.caption else ():
            entry.caption = entry.caption or functools.partial(_json_caption, file, columns.caption or "")
        return

    def used_values(file: SourceFile) -> dict[str, Any] | BrokenItem:
        row = _json_or_error(file)
        return row if isinstance(row, BrokenItem) else {name: row.get(name) for name in columns.used}

    for (entry, file), row in zip(pairs, for_each(used_values, [file for _, file in pairs]), strict=True):
        columns.where = file.name
        columns.describe(entry, {} if isinstance(row, BrokenItem) else row)
        if isinstance(row, BrokenItem):
            entry.break_with(str(row))


def _keys(image: SourceFile) -> tuple[str, ...]:
    """`a.b.jpg` goes with `a.b.jpg.txt` or `a.b.txt`, and in an archive, by WebDataset's rule, with `a.txt`."""
    return (image.name, posixpath.splitext(image.name)[0], *([_sample_key(image)] if image.within else ()))


def _side_of(image: SourceFile, sides: Mapping[str, SourceFile]) -> SourceFile | None:
    return next((sides[key] for key in _keys(image) if key in sides), None)


def _extension(file: SourceFile) -> str:
    return file.name.rpartition("/")[2].partition(".")[2].lower()


def _sample_key(file: SourceFile) -> str:
    folder, slash, base = file.name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def _text(file: SourceFile) -> str:
    try:
        return caption_of(decode_text(file.read(), file.name))
    except UserError:
        raise BrokenItem(f"its {file.suffix} file is not UTF-8 text") from None


def _text_or_error(file: SourceFile) -> str | BrokenItem:
    try:
        return _text(file)
    except BrokenItem as error:
        return error


def _json_or_error(file: SourceFile) -> dict[str, Any] | BrokenItem:
    try:
        row = json.loads(_text(file))
    except (BrokenItem, ValueError, RecursionError):
        row = None
    return row if isinstance(row, dict) else BrokenItem("its .json file is not a JSON object")


def _json_caption(file: SourceFile, key: str) -> str:
    if isinstance(row := _json_or_error(file), BrokenItem):
        raise row
    return caption_of(row.get(key))
