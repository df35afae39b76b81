"""From a source's files, in any of the formats, to items with labels, splits and captions."""

import collections
import logging
import posixpath
from collections.abc import Sequence

from genk8s_trainers.data.files import SourceFile
from genk8s_trainers.data.images.columns import MAX_CLASSES, Reading, distinct, named_label
from genk8s_trainers.data.images.copies import without_copies
from genk8s_trainers.data.images.entries import Entry, entry_of
from genk8s_trainers.data.images.finding import SOURCE_SUFFIXES, UNREAD_SUFFIXES, image_files
from genk8s_trainers.data.images.layout import NO_CLASS, ClassUse, are_strays, laid_out
from genk8s_trainers.data.images.metadata import class_names, join_metadata
from genk8s_trainers.data.images.parquet import PARQUET_SUFFIXES, holds_images, parquet_entries
from genk8s_trainers.data.images.side_files import SIDE_SUFFIXES, join_side_files, one_image_a_sample
from genk8s_trainers.data.names import HELD_OUT, UNLABELLED, is_description
from genk8s_trainers.data.preparer import Item
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

_CHOICES = ("class_depth", "image_column", "label_column", "caption_column")


def labelled_items(
    source: Source, files: Sequence[SourceFile] | None = None, use: ClassUse = "needed"
) -> tuple[list[Item], list[str]]:
    """Return an item for each image, and the classes. `files` are what `image_files` picked, if they are listed."""
    files, settings = files or source.files(SOURCE_SUFFIXES, image_files), source.settings
    if any(getattr(settings, key) is not None for key in _CHOICES):
        source.read_as([getattr(settings, key) for key in _CHOICES])
    reading = Reading(source, use == "needed")
    entries = laid_out(without_copies(_entries(files, reading), source), source, use)
    shared = posixpath.commonprefix([entry.file.name for entry in entries if not entry.is_broken])
    entries = _with_labels(_in_use(entries, source), source, use)
    _unify_case(entries, reading)
    classes = _classes(entries, reading)
    entries = _of_known_classes(entries, classes, source)
    if len({entry.split == HELD_OUT for entry in entries}) == 1:
        if entries[0].split is not None:
            log.warning("The source has only one usable split, so data.held_out of its images are held out.")
        for entry in entries:
            entry.split = None
    has_captions = any(entry.caption for entry in entries)
    if has_captions:
        source.read_as("captions")
    if has_captions and (bare := sum(entry.caption is None for entry in entries)):
        log.warning("%d of the %d images have no caption, and get an empty one.", bare, len(entries))
    labels = {name: label for label, name in enumerate(classes)}
    items = [
        Item(
            name,
            (each.file,),
            labels[str(each.label)],
            each.split,
            (each.caption or str) if has_captions else None,
            each.bundle,
        )
        for name, each in zip(_names(entries, shared[: shared.rfind("/") + 1]), entries, strict=True)
    ]
    source.has_own_split = any(entry.split == HELD_OUT for entry in entries)
    source.classes = [] if use == "unused" else classes
    return sorted(items, key=lambda item: item.name), classes


def _entries(files: Sequence[SourceFile], reading: Reading) -> list[Entry]:
    kinds = collections.defaultdict(list)
    for file in files:
        suffix = file.suffix
        if is_description(file.name) and not (suffix in PARQUET_SUFFIXES and holds_images(file)):
            kinds["names" if suffix == ".txt" else "metadata"].append(file)
        else:
            kinds["rows" if suffix in PARQUET_SUFFIXES else "side" if suffix in SIDE_SUFFIXES else "image"].append(file)
    # With data.class_depth, numbered archives that hold no folders are the classes.
    are_classes = bool(reading.source.settings.class_depth)
    entries = [entry_of(file, may_be_shard=not (are_classes and file.within == 1)) for file in kinds["image"]]
    entries = one_image_a_sample(entries, reading)
    if any(entry.is_packed for entry in entries):
        reading.source.read_as("shards")
    for entry in entries:
        if entry.file.suffix in UNREAD_SUFFIXES:
            entry.break_with(f"{entry.file.suffix} images are not read; convert it to PNG or JPEG")
    if kinds["metadata"] and entries:
        join_metadata(kinds["metadata"], entries, reading)
    join_side_files(kinds["side"], entries, reading)
    if not (entries := entries + parquet_entries(reading.source.some_shards(kinds["rows"]), reading)):
        raise UserError(f"The Parquet files of {reading.source} have no rows. Write them again.")
    for file in kinds["names"]:
        _name_numbers(file, entries, reading)
    settings = reading.source.settings
    if settings.label_column and not any(entry.label is not None for entry in entries):
        raise UserError(f"No image of {reading.source} has a {settings.label_column!r}. Correct data.label_column.")
    if settings.caption_column and settings.captions and not any(entry.caption for entry in entries):
        raise UserError(f"No image of {reading.source} has a {settings.caption_column!r}. Correct data.caption_column.")
    return entries


def _name_numbers(file: SourceFile, entries: Sequence[Entry], reading: Reading) -> None:
    """Name the numbered labels in and below the folder of a list of class names."""
    folder = file.name[: file.name.rfind("/") + 1]
    if not (
        numbered := [each for each in entries if isinstance(each.label, int) and each.file.name.startswith(folder)]
    ):
        reading.source.pass_over(f"{file.name}, as no labels are numbers")
        return
    names = class_names(file)
    reading.declared |= dict.fromkeys(names)
    for entry in numbered:
        entry.label = named_label(entry.label, names, f"{entry.file.name}, with {file.name},")


def _in_use(entries: list[Entry], source: Source) -> list[Entry]:
    kept = [entry for entry in entries if entry.split != UNLABELLED] or entries
    if len(kept) < len(entries):
        folder = next(entry.split_folder for entry in entries if entry.split == UNLABELLED)
        source.pass_over(f"{counted(len(entries) - len(kept), 'image')} of the unlabelled split {folder!r}")
    return kept


def _with_labels(entries: list[Entry], source: Source, use: ClassUse) -> list[Entry]:
    """Deal with the images that a table or a side file gives no label."""
    training = [entry for entry in entries if entry.split != HELD_OUT] or entries
    bare = [entry for entry in training if entry.label is None and not entry.is_broken]
    some = next((entry.label for entry in training if entry.label is not None), None)
    if bare and some is not None and use == "needed":
        what = f"{counted(len(bare), 'image')} without a label, such as {bare[0].file.name!r}"
        if not are_strays(len(bare), len(training)):
            raise UserError(f"{source} has {what}. Label or remove them, or add data.class_depth=0 for no classes.")
        source.pass_over(what)
        left_out = set(map(id, bare))
        entries = [entry for entry in entries if id(entry) not in left_out]
    for entry in entries:
        if entry.label is None:
            # A broken image only has to be counted, and must not add a class.
            entry.label = some if entry.is_broken and some is not None else NO_CLASS
    return entries


def _unify_case(entries: Sequence[Entry], reading: Reading) -> None:
    """A typed `Cat` among `cat`s gets the commoner spelling. Single letters stay apart, as sets of glyphs need."""
    typed = [entry for entry in entries if entry.is_described and isinstance(entry.label, str) and len(entry.label) > 1]
    uses = collections.Counter(str(entry.label) for entry in typed)
    commonest = {name.casefold(): name for name in sorted(uses, key=lambda name: (uses[name], name))}
    for entry in typed:
        if entry.label not in reading.declared:
            entry.label = commonest[str(entry.label).casefold()]


def _classes(entries: Sequence[Entry], reading: Reading) -> list[str]:
    """The class names in the order of their labels. Each entry's label becomes its class's name."""
    training = [entry for entry in entries if entry.split != HELD_OUT] or entries
    numbers = {entry.label for entry in entries if isinstance(entry.label, int)}
    names = {entry.label for entry in training if isinstance(entry.label, str)}
    listed = list(reading.declared)
    if numbers and names - {NO_CLASS} and reading.needs_classes:
        folders = {entry.label for entry in training if isinstance(entry.label, str) and not entry.is_described}
        if (folders or listed) and not all(name.isdecimal() for name in names):
            raise UserError(
                f"Some images of {reading.source} have numbered labels, and others classes such as {min(names)!r}. "
                "Name the numbers in a classes.txt beside those images, one on each line."
            )
    elif numbers and max(numbers) < MAX_CLASSES:
        # The numbers stay the labels, as pretrained weights and other tools count on them.
        known = reading.names or _folder_names(entries)
        listed = distinct([known.get(number, str(number)) for number in range(max(numbers) + 1)])
        for entry in entries:
            entry.label = listed[entry.label] if isinstance(entry.label, int) else entry.label
    for entry in entries:
        entry.label = str(entry.label)
    others = {str(entry.label) for entry in training} - set(listed)
    return listed + sorted(others, key=lambda name: (name == NO_CLASS, name))


def _folder_names(entries: Sequence[Entry]) -> dict[int, str]:
    """Keys like `n01440764/12` name a numbered label, if each number goes with one folder and no other."""
    pairs = {(entry.label, "/".join(entry.folders)) for entry in entries if isinstance(entry.label, int)}
    is_one_to_one = len(pairs) == len(dict(pairs)) == len({name for _, name in pairs if name})
    return dict(pairs) if is_one_to_one else {}


def _of_known_classes(entries: list[Entry], classes: Sequence[str], source: Source) -> list[Entry]:
    """Leave out the held-out images of other classes, or of none. Letter case does not make another class."""
    known = {name.casefold(): name for name in classes} | {name: name for name in classes}
    kept = []
    for entry in entries:
        if name := known.get(str(entry.label)) or known.get(str(entry.label).casefold()):
            entry.label = name
            kept.append(entry)
    if len(kept) < len(entries):
        count = counted(len(entries) - len(kept), "held-out image")
        source.pass_over(f"{count} with no class, or with one that training lacks")
    return kept


def _names(entries: Sequence[Entry], shared: str) -> list[str]:
    """Name each image by the path that it has, or would have in class folders.

    The name decides its place in the order and whether it is held out, which should not depend on the format.
    """

    def name_of(entry: Entry) -> str:
        if not (entry.is_packed or entry.is_described):
            return entry.file.name.removeprefix(shared)
        parts = entry.split_folder, entry.label, posixpath.basename(entry.file.name)
        return "/".join(str(part) for part in parts if part not in ("", NO_CLASS))

    names = list(map(name_of, entries))
    uses = collections.Counter(names)
    return [name if uses[name] == 1 else entry.file.name for name, entry in zip(names, entries, strict=True)]
