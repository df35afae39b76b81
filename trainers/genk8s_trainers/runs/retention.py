"""Which checkpoints pruning may remove."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from genk8s_trainers.runs.checkpoint_index import Entry


def surplus(entries: "Sequence[Entry]", keep_last: int, keep_trail: bool) -> "list[Entry]":
    """Of `entries`, which come newest first, those that no rule keeps."""
    good = [entry for entry in entries if entry.is_good]
    if not good:
        return []
    newest, recent = good[0], good[:keep_last]
    kept = recent + [entry for entry in entries if entry.info and entry.info.keep] + before_trouble(good)
    folders = {entry.folder for entry in (*kept, *winners(good).values())}
    if keep_trail:
        folders |= _trail(good, folders)
    return [
        entry
        for entry in entries
        if entry.folder not in folders
        # What lies beyond the newest good checkpoint is still being written, or is newer work that may be put back.
        and entry.rank < newest.rank
        and entry.step <= newest.step
        and not (entry.damage and (len(recent) < keep_last or entry.rank > recent[-1].rank))
    ]


def winners(entries: "Sequence[Entry]") -> "dict[int, Entry]":
    """The best good checkpoint of each series of scores, the latest series first. `entries` come newest first."""
    found = {series: entry for entry in reversed(entries) if entry.is_good for series in entry.best_in}
    return {series: found[series] for series in sorted(found, reverse=True)}


def before_trouble(good: "Sequence[Entry]") -> "list[Entry]":
    """The checkpoints to go back to, the safer one first.

    The weights that gave the first bad gradient may be ruined already, so the checkpoint before theirs counts too.
    """
    first_bad = good[0].info.trouble_from if good and good[0].info else None
    if first_bad is None:
        return []
    found = (next((entry for entry in good if entry.step <= last), None) for last in (first_bad - 1, first_bad))
    return [entry for entry in found if entry]


def _trail(good: "Sequence[Entry]", kept: set[str]) -> set[str]:
    """Older checkpoints, spaced so that no gap is longer than its age. That is one or two for each doubling of age."""
    # A run's first save only shows that saving works, and holds too little training to keep for good.
    by_step = sorted((entry for entry in good if entry.info and not entry.info.is_first), key=lambda entry: entry.step)
    trail: list[Entry] = []
    for entry, following in itertools.pairwise(by_step):
        if not trail or entry.folder in kept or following.step - trail[-1].step > good[0].step - following.step:
            trail.append(entry)
    return {entry.folder for entry in trail}
