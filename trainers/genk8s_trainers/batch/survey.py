"""How `prepare` has understood a source: its splits and classes in numbers, and a contact sheet."""

import collections
import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from genk8s_trainers.data import HELD_OUT, TRAIN, BrokenItem, Item, Preparer, Source
from genk8s_trainers.data.files import spread
from genk8s_trainers.data.writer import split_of
from genk8s_trainers.utils.formatting import counted
from genk8s_trainers.viz.images import grid, png

_LISTED_CLASSES = 40
_COLUMNS, _ROWS, _TILE = 8, 8, 144
_BACKGROUND = (225, 225, 225)


def survey(source: Source, items: Sequence[Item], broken: Sequence[str] = ()) -> dict[str, Any]:
    """Count the images in each split and class, without the `broken` ones. Other items are not one sample each."""
    found: dict[str, Any] = {"items": len(items), "passed_over": source.passed_over}
    if source.classes is None:
        return found
    left_out, share = set(broken), source.settings.held_out
    usable = [item for item in items if item.name not in left_out]
    counts = collections.Counter((item.label, split_of(item, 0, share)) for item in usable)
    return found | {
        "images": {split: sum(n for (_, own), n in counts.items() if own == split) for split in (TRAIN, HELD_OUT)},
        "has_own_split": source.has_own_split,
        "has_captions": items[0].caption is not None,
        "classes": [
            {"name": name, **{split: counts[label, split] for split in (TRAIN, HELD_OUT)}}
            for label, name in enumerate(source.classes)
        ],
    }


def describe_survey(found: dict[str, Any]) -> list[str]:
    lines = []
    if "images" in found:
        chosen = "as the source says" if found["has_own_split"] else "by data.held_out"
        training, held_out = (found["images"][split] for split in (TRAIN, HELD_OUT))
        lines.append(f"Splits: {counted(training, 'image')} to train on, and {held_out} held out {chosen}.")
        lines += _class_lines(found["classes"])
        lines.append("Captions: kept." if found["has_captions"] else "Captions: none.")
    lines += [f"Passed over: {what}." for what in found["passed_over"] or ["nothing"]]
    return lines


def _class_lines(classes: list[dict[str, Any]]) -> list[str]:
    if [each["name"] for each in classes] in ([], ["."]):
        return ["Classes: none."]
    lines = [f"Classes: {len(classes)}.", f"  {'label':>6} {'train':>9} {'held out':>9}  name"]
    for label, each in enumerate(classes[:_LISTED_CLASSES]):
        lines.append(f"  {label:>6} {each[TRAIN]:>9} {each[HELD_OUT]:>9}  {each['name']}")
    if counts := [each[TRAIN] for each in classes[_LISTED_CLASSES:]]:
        lines.append(f"  {len(counts)} more have {min(counts)} to {max(counts)} to train on; --json lists them.")
    return lines


def contact_sheet(preparer: Preparer, source: Source, items: Sequence[Item]) -> bytes | None:
    """A PNG of some items as they are prepared, by class and split, or None if they are not pictures."""
    tiles, labels = [], []
    for item, split in _examples(items, source.settings.held_out):
        with contextlib.suppress(BrokenItem):
            if (pixels := preparer.picture(item)) is None:
                return None
            # Small images are enlarged without smoothing, so that their true size shows.
            method = Image.Resampling.NEAREST if max(pixels.shape[:2]) < _TILE else Image.Resampling.BICUBIC
            image = Image.fromarray(pixels)
            size = [max(1, round(side * _TILE / max(image.size))) for side in image.size]
            tiles.append(
                np.asarray(ImageOps.pad(image.resize((size[0], size[1]), method), (_TILE, _TILE), color=_BACKGROUND))
            )
            name = source.classes[item.label] if len(source.classes or ()) > 1 and source.classes else item.name[-22:]
            labels.append(f"held out: {name}" if split == HELD_OUT else name)
    return png(grid(tiles, labels, _COLUMNS)) if tiles else None


def _examples(items: Sequence[Item], share: float) -> list[tuple[Item, str]]:
    """Up to a sheet of items, with as many classes as fit, and a few held-out ones of each."""
    by_class: dict[int, dict[str, list[Item]]] = collections.defaultdict(lambda: {TRAIN: [], HELD_OUT: []})
    # Items of one bundle are the cheapest to read together.
    for item in itertools.takewhile(lambda item: item.bundle == items[0].bundle, items):
        if item.files:
            by_class[item.label][split_of(item, 0, share)].append(item)
    labels = spread(sorted(by_class), _COLUMNS * _ROWS // 2)
    each = next((count for count in (32, 16, 8, 4) if count * len(labels) <= _COLUMNS * _ROWS), 2)
    examples = []
    for label in labels:
        held_out = by_class[label][HELD_OUT][: max(1, each // 4)]
        examples += [(item, TRAIN) for item in by_class[label][TRAIN][: each - len(held_out)]]
        examples += [(item, HELD_OUT) for item in held_out]
    return examples
