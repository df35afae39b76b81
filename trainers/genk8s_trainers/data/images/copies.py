"""Leave out what published sets keep beside their images: shrunken copies, thumbnails and masks."""

import collections
import itertools
import posixpath
import re
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data.files import BrokenItem, SourceFile, spread
from genk8s_trainers.data.images.decoding import decode_image
from genk8s_trainers.data.images.entries import Entry, Folders
from genk8s_trainers.data.images.value_range import OwnRange
from genk8s_trainers.data.names import IMAGE_WORDS, words_of
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import counted, some_of

_LOW = re.compile(r"lr|lq|lrbic\w*|lowres\w*|downsampled|downscaled")
_HIGH = re.compile(r"hr|hq|gt|gtmod|hi(gh)?res\w*|originals?")
_EXTRAS = frozenset({"thumbnails", "thumbs", "masks", "annotations", "segmentation", "segmentations", "trimaps"})
_LOW_FILE = re.compile(r"(?i)[-_]lr(?=\.\w+$)")
_SCALE = re.compile(r"(?i)[-_]?(x\d+[a-z]?|\d+x|lr|hr)$")
_MOST_VERSIONS, _PROBES, _SIDE = 16, 3, 8
_SMALLER_BY, _ALIKE = 0.8, 0.9

_Look = tuple[tuple[int, int], NDArray[np.float64]]


def without_copies(entries: list[Entry], source: Source) -> list[Entry]:
    folders = collections.defaultdict(list)
    for entry in entries:
        if not entry.is_packed and not entry.is_broken:
            folders[entry.folders].append(entry.file)
    copies = _named_as_copies(folders)
    copies |= _shrunken({folder: files for folder, files in folders.items() if folder not in copies})
    kept = [entry for entry in entries if entry.folders not in copies]
    if any(_LOW_FILE.search(entry.file.name) for entry in kept):
        names = {entry.file.name.lower() for entry in kept}
        is_low = [
            (high := _LOW_FILE.sub(lambda low: f"{low[0][0]}hr", name)) != name and high in names
            for name in (entry.file.name.lower() for entry in kept)
        ]
        kept = [entry for entry, low in zip(kept, is_low, strict=True) if not low]
    if len(kept) < len(entries):
        places = some_of(sorted(set(copies.values())), 3) or "files named _LR"
        source.pass_over(
            f"{counted(len(entries) - len(kept), 'shrunken copy or mask', 'shrunken copies or masks')} ({places})"
        )
        source.read_as("copies", len(kept))
    return kept


def _named_as_copies(folders: Iterable[Folders]) -> dict[Folders, str]:
    """The folders in or below one like `LR` beside `HR`, or `masks` beside `images`, each with that one's path."""
    children: dict[Folders, dict[str, frozenset[str]]] = collections.defaultdict(dict)
    for folder in folders:
        for depth, name in enumerate(folder):
            if name not in children[folder[:depth]]:
                children[folder[:depth]][name] = frozenset(map(str.lower, words_of(name)))
    tops = set[Folders]()
    for parent, names in children.items():
        low = {name for name, words in names.items() if any(map(_LOW.fullmatch, words))}
        extras = {name for name, words in names.items() if words & _EXTRAS}
        others = {words for name, words in names.items() if name not in low and name not in extras}
        has_high = bool(low or extras) and any(_HIGH.fullmatch(word) for words in others for word in words)
        has_images = any(words & IMAGE_WORDS for words in others)
        tops |= {(*parent, name) for name in low if has_high}
        tops |= {(*parent, name) for name in extras if has_high or has_images or names[name] - _EXTRAS in others}
    prefixes = ((folder, folder[:depth]) for folder in folders if tops for depth in range(len(folder), 0, -1))
    return {folder: "/".join(top) for folder, top in prefixes if top in tops}


def _shrunken(folders: dict[Folders, list[SourceFile]]) -> dict[Folders, str]:
    """The folders whose files have another folder's names, and show its pictures at a smaller size."""
    firsts = collections.defaultdict(list)
    for folder, files in folders.items() if len(folders) > 1 else ():
        firsts[_stem(files[0])].append(folder)
    groups = collections.defaultdict(list)
    for stem, found in firsts.items():
        for folder in found:
            # If each of many classes numbers its files alike, only folders of one name are compared.
            groups[stem, folder[-1:] if len(found) > _MOST_VERSIONS else ()].append(folder)
    copies, verdicts = {}, dict[tuple[Folders, Folders], bool]()
    for group in (group for group in groups.values() if 1 < len(group) <= _MOST_VERSIONS):
        sizes = {folder: sum(file.size for file in folders[folder]) / len(folders[folder]) for folder in group}
        looks = dict[str, _Look | None]()
        for small, large in itertools.permutations(group, 2):
            if small not in copies and sizes[small] < _SMALLER_BY * sizes[large]:
                # One verdict on `small/` and `large/` holds for all the folders below them.
                shared = len(posixpath.commonprefix([small[::-1], large[::-1]]))
                pair = small[: len(small) - shared], large[: len(large) - shared]
                if pair not in verdicts:
                    verdicts[pair] = _is_copy(folders[small], folders[large], looks)
                if verdicts[pair]:
                    copies[small] = "/".join(pair[0]) or "the top folder"
    return copies


def _is_copy(small: list[SourceFile], large: list[SourceFile], looks: dict[str, _Look | None]) -> bool:
    originals = {_stem(file): file for file in large}
    pairs = [(file, originals[stem]) for file in small if (stem := _stem(file)) in originals]
    if len(pairs) < _ALIKE * len(small):
        return False
    for pair in spread(pairs, _PROBES):
        looks |= {file.name: _look(file) for file in pair if file.name not in looks}
        copy, original = (looks[file.name] for file in pair)
        if not (copy and original and max(copy[0]) < max(original[0]) and copy[1] @ original[1] > _ALIKE):
            return False
    return True


def _look(file: SourceFile) -> _Look | None:
    """An image's size, and a unit vector of its rough pattern. A broken or blank image has neither."""
    try:
        image = decode_image(file.read(), value_range=OwnRange())
    except (BrokenItem, UserError):
        return None
    pixels = np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.BILINEAR), np.float64)
    pattern = (pixels - pixels.mean((0, 1))).ravel()
    return (image.size, pattern / length) if (length := np.linalg.norm(pattern)) else None


def _stem(file: SourceFile) -> str:
    return _SCALE.sub("", posixpath.splitext(posixpath.basename(file.name))[0]).lower()
