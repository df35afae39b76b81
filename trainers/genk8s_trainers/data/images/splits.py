"""Telling which folders are splits."""

import collections
from collections.abc import Collection, Mapping
from typing import NamedTuple

from genk8s_trainers.data.images.entries import Folders
from genk8s_trainers.data.names import HELD_OUT, TRAIN, SplitName, split_named, telling_words
from genk8s_trainers.errors import UserError


class Place(NamedTuple):
    split: str | None
    split_folder: str
    folders: Folders
    """The other folders, which may name a class."""


def places_of(paths: Collection[Folders], depth: int = 0) -> dict[Folders, Place]:
    """The split of each folder. Splits may lie at any depth, as in `cats/train`."""
    children = collections.defaultdict(list)
    for path in paths:
        if len(path) > depth:
            children[path[depth]].append(path)
    places = {path: Place(None, "", path) for path in paths if len(path) == depth}
    are_flat = all(len(path) <= depth + 1 for path in paths)
    splits = split_folders(children, are_flat)
    if splits and (others := sorted(children.keys() - splits.keys())):
        raise UserError(
            f"The folder {others[0][:100]!r} holds images, but lies beside the training and held-out folders. "
            "Move it away, or give each folder as a source; if all are classes, rename the one called like a split."
        )
    # In trainA, trainB, testA and testB, the rest of the name is a class.
    has_kinds = len(_paired_rests(splits)) > 1
    for name, below in children.items():
        if not splits:
            places |= places_of(below, depth + 1)
            continue
        kind = (splits[name].rest,) if has_kinds and splits[name].rest else ()
        first = depth + 1 + _wrappers(below, depth)
        places |= {path: Place(splits[name].split, name, (*path[:depth], *kind, *path[first:])) for path in below}
    return places


def split_folders(names: Collection[str], are_flat: bool) -> dict[str, SplitName]:
    """Those of some sibling folders that are splits. Beside other classes, `train` or `test_tube` is a class too."""
    named = {name: found for name in names if (found := split_named(name))}
    if any("".join(telling_words(name)).lower() == "train" for name in named):
        # Beside `train`, `trainval` repeats its images and the held-out ones.
        named = {name: each for name, each in named.items() if "".join(telling_words(name)).lower() != "trainval"}
    rests = {each.rest.lower() for each in named.values()}
    if _paired_rests(named):
        return named
    if not named or len(named) < len(names):
        return {}
    if len(rests) == 1 and (len(named) > 1 or rests == {""}):
        return named
    if not {each.split for each in named.values()} >= {TRAIN, HELD_OUT}:
        return {}
    if are_flat:
        first, second = sorted(named)[:2]
        raise UserError(
            f"The folders {first[:100]!r} and {second[:100]!r} may be splits or classes. "
            "Call them train and val if they are splits, and otherwise leave those words out of their names."
        )
    return named


def _paired_rests(named: Mapping[str, SplitName]) -> set[str]:
    training, held_out = ({each.rest.lower() for each in named.values() if each.split == s} for s in (TRAIN, HELD_OUT))
    return training & held_out


def _wrappers(paths: Collection[Folders], depth: int) -> int:
    """How many lone folders below a split say nothing, as in `seg_train/seg_train/` and `train/images/cats/`."""
    count, split = 0, split_named(next(iter(paths))[depth])
    while len(names := {path[depth + count + 1 : depth + count + 2] for path in paths}) == 1 and (name := names.pop()):
        has_more = all(len(path) > depth + count + 2 for path in paths)
        again = split_named(name[0])
        if not ((again and split and again.split == split.split) or (has_more and not telling_words(name[0]))):
            break
        count += 1
    return count
