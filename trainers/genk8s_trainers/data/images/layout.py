"""Taking splits and classes from the names of folders."""

import dataclasses
import logging
from collections.abc import Sequence

from genk8s_trainers.data.files import SourceFile
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item
from genk8s_trainers.errors import UserError

log = logging.getLogger(__name__)

NO_CLASS = "."
"""The class of images that are in no sub-folder."""

_SPLITS = dict.fromkeys(("train", "training"), TRAIN) | dict.fromkeys(
    ("val", "valid", "validation", "test", "testing"), HELD_OUT
)


def labelled_items(files: Sequence[SourceFile]) -> tuple[list[Item], list[str]]:
    """Return an item for each file, and the sorted classes. A class is a top folder, or one below `train` or `val`."""
    tops = {file.name.partition("/")[0] for file in files if "/" in file.name}
    has_splits = {_SPLITS.get(top.lower()) for top in tops} >= {TRAIN, HELD_OUT}
    if has_splits and (others := sorted(top for top in tops if top.lower() not in _SPLITS)):
        raise UserError(
            f"The folder {others[0][:100]!r} holds images, but lies beside the training and held-out folders. "
            "Move it away or into one of them; if they are all classes, rename the one called like a split."
        )

    def place(file: SourceFile) -> tuple[str | None, str]:
        folders = file.name.split("/")[:-1]
        split = _SPLITS[folders.pop(0).lower()] if has_splits and folders else None
        return split, folders[0] if folders else NO_CLASS

    names = {name for split, name in map(place, files) if split != HELD_OUT}
    classes = sorted(names, key=lambda name: (name == NO_CLASS, name))
    if NO_CLASS in names and len(names) > 1:
        log.warning("Some images are in no class folder. They form the last class, %r.", NO_CLASS)
    labels = {name: label for label, name in enumerate(classes)}
    places = zip(files, map(place, files), strict=True)
    items = [Item(file.name, (file,), labels[name], split) for file, (split, name) in places if name in labels]
    if len(items) < len(files):
        log.warning("Skipping %d held-out images whose class is not among the training ones.", len(files) - len(items))
    if has_splits and not any(item.split == HELD_OUT for item in items):
        log.warning("No held-out image is left, so data.held_out of the training ones are held out.")
        items = [dataclasses.replace(item, split=None) for item in items]
    return items, classes
