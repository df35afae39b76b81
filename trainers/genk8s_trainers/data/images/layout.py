"""Taking splits and classes from the names of folders, or refusing a layout that can be read in two ways."""

import collections
import posixpath
from collections.abc import Collection, Sequence
from typing import Literal

from genk8s_trainers.data.images.entries import Entry, Folders
from genk8s_trainers.data.images.splits import places_of, split_folders
from genk8s_trainers.data.names import HELD_OUT, UNLABELLED, SplitName, split_named, telling_words
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import counted

NO_CLASS = "."
"""The class of images that have none."""

ClassUse = Literal["needed", "kept", "unused"]
"""A model trains on the classes; or the records only keep them, so that doubt is harmless; or they mean nothing."""

_PLAIN_SPLITS = frozenset({"", "train", "training", "val", "valid", "validation", "test", "testing"})
_STRAY_SHARE, _STRAY_COUNT = 0.05, 2
_BUCKET_DIGITS, _BUCKET_SIZE = 5, 1000


def laid_out(entries: list[Entry], source: Source, use: ClassUse) -> list[Entry]:
    """Give each entry the split and the label that its folders say, unless it has its own."""
    is_alone = len(source.locations) == 1
    entries = _laid_out(entries, source, use, NO_CLASS) if is_alone else _joined(entries, source, use)
    if use == "unused" and any(entry.split for entry in entries):
        # Otherwise held-out images would be left out if their folders differ from the training ones.
        for entry in entries:
            entry.label = NO_CLASS
    return entries


def _joined(entries: list[Entry], source: Source, use: ClassUse) -> list[Entry]:
    """Several sources each have their own layout, and classes of one name are one class."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[entry.folders[0]].append(entry)
    names = {top: top.rpartition("\\")[2] for top in groups}
    splits, found = split_folders({name for name in names.values() if name}, are_flat=False), []
    for top, group in groups.items():
        for entry in group:
            entry.folders = entry.folders[1:]
        # A source without class folders is a class, as it would be in a folder beside the others.
        shared = [name for name in (names[top], *_shared(group)) if name]
        named = next(filter(None, (splits.get(name) or _plain_split(name) for name in shared)), None)
        own = [name for name in shared if name not in splits and not _plain_split(name)]
        own = [name for name in own if telling_words(name) or name.isdecimal()]
        for entry in _laid_out(group, source, use, own[-1] if own else NO_CLASS):
            entry.split = entry.split or (named and named.split)
            found.append(entry)
    return found


def are_strays(count: int, total: int) -> bool:
    """Whether so few images are a cover or a figure, and not part of the set."""
    return count <= max(_STRAY_COUNT, _STRAY_SHARE * total) and 3 * count <= total


def _plain_split(name: str) -> SplitName | None:
    return named if (named := split_named(name)) and not named.rest else None


def _laid_out(entries: list[Entry], source: Source, use: ClassUse, fallback: str) -> list[Entry]:
    depth = source.settings.class_depth
    is_strict = use == "needed" and depth is None
    _move(entries, {path: tuple(filter(None, path)) for path in _paths(entries)})
    _without_buckets(entries, source)
    _strip_shared(entries)
    # A model without classes can use loose images, unless they lie beside a set that has splits or labels.
    has_splits = any(place.split for place in places_of(_paths(entries)).values())
    drops_loose = is_strict or (depth is None and (has_splits or any(entry.is_described for entry in entries)))
    while drops_loose and len(kept := _without_loose(entries, source, is_strict)) < len(entries):
        _strip_shared(entries := kept)
    places = places_of(_paths(entries))
    for entry in entries:
        place = places[entry.folders]
        entry.folders = place.folders
        if entry.split is None:
            entry.split, entry.split_folder = place.split, place.split_folder
    usual = {path[: bool(place.split)] + place.folders == path for path, place in places.items()}
    if False in usual or not {place.split_folder.lower() for place in places.values()} <= _PLAIN_SPLITS:
        source.read_as(sorted(places.items()))
    if is_strict:
        entries = _without_loose(entries, source, is_strict)
    training = _paths([each for each in entries if not each.is_described and each.split not in (HELD_OUT, UNLABELLED)])
    levels = slice(depth) if depth is not None else _class_levels(training, source, is_strict)
    for entry in entries:
        if not entry.is_described:
            entry.label = "/".join(entry.folders[levels]) or (NO_CLASS if depth == 0 else fallback)
    return entries


def _class_levels(paths: Collection[Folders], source: Source, is_strict: bool) -> slice:
    if all(len(path) > 1 and path[0].lower() == path[1][0].lower() for path in paths) and len(paths) > 1:
        # Places and SUN sort their classes into a folder for each initial.
        source.read_as("initials")
        return slice(1, None)
    below = collections.defaultdict(list)
    for path in sorted(paths):
        below[path[:1]].append(path)
    for found in below.values() if is_strict else ():
        # Folders inside a class that has images of its own, or a chain like `cats/images`, are not classes.
        if found[0] != found[-1][: len(found[0])]:
            deepest = max(map(len, paths))
            raise UserError(
                f"{'/'.join(found[0])!r} and {'/'.join(found[-1])!r} may be two classes, or both the class "
                f"{found[0][0]!r}. Add data.class_depth={deepest} for two, or data.class_depth=1 for one."
            )
    return slice(1)


def _without_loose(entries: list[Entry], source: Source, is_strict: bool) -> list[Entry]:
    """Leave out a few images that lie beside the folders of the others, and if `is_strict` refuse many."""
    training = [entry for entry in entries if entry.split not in (HELD_OUT, UNLABELLED) and not entry.is_broken]
    loose = [entry for entry in training if not entry.folders and not entry.is_described]
    if not 0 < len(loose) < len(training):
        return entries
    what = f"{counted(len(loose), 'image')} in no class folder, such as {loose[0].file.name!r}"
    if not are_strays(len(loose), len(training)):
        if not is_strict:
            return entries
        raise UserError(
            f"{source} has {what}, beside folders of images. Move them, or add data.class_depth=1 to make them a "
            "class, or data.class_depth=0 for no classes."
        )
    source.pass_over(what)
    source.read_as("loose", len(loose))
    left_out = set(map(id, loose))
    return [entry for entry in entries if id(entry) not in left_out]


def _without_buckets(entries: Sequence[Entry], source: Source) -> None:
    """FFHQ and img2dataset deal numbered files into numbered folders, which are not classes."""

    def is_in_bucket(entry: Entry) -> bool:
        folder, stem = "".join(entry.folders[-1:]), posixpath.basename(entry.file.name).partition(".")[0]
        if len(folder) < _BUCKET_DIGITS or not (folder + stem).isdecimal() or len(stem) < len(folder):
            return False
        return (len(stem) > len(folder) and stem.startswith(folder)) or int(stem) // _BUCKET_SIZE * _BUCKET_SIZE == int(
            folder
        )

    if all(map(is_in_bucket, entries)) and len(paths := _paths(entries)) > 1:
        _move(entries, {path: path[:-1] for path in paths})
        source.read_as("buckets")


def _paths(entries: Sequence[Entry]) -> list[Folders]:
    return list(dict.fromkeys(entry.folders for entry in entries))


def _shared(entries: Sequence[Entry]) -> Folders:
    return tuple(posixpath.commonprefix(_paths(entries)))


def _strip_shared(entries: Sequence[Entry]) -> None:
    if shared := len(_shared(entries)):
        _move(entries, {path: path[shared:] for path in _paths(entries)})


def _move(entries: Sequence[Entry], paths: dict[Folders, Folders]) -> None:
    for entry in entries:
        entry.folders = paths[entry.folders]
