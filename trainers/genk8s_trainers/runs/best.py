"""The checkpoint with the best score.

Each checkpoint that beats all before it gets a mark in its folder, so the newest mark is the best. Scores that cannot
be compared with the earlier ones, as after a change of `eval.count`, begin a new series of marks.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from genk8s_trainers.runs.checkpoint_index import Entry, mark_name
from genk8s_trainers.runs.retention import winners
from genk8s_trainers.store import Store
from genk8s_trainers.store.records import read_record

_MEASURING = ("eval", "sample")
_SAME_SCORE = ("every_steps", "batch", "input")


@dataclasses.dataclass
class Mark:
    name: str
    """The score's full name, such as `eval/loss`."""
    value: float
    maximize: bool
    measured_with: dict[str, Any]
    """The data's fingerprint and the settings that decide the score."""

    def compares_with(self, name: str, maximize: bool, measured_with: Mapping[str, Any]) -> bool:
        # A key that the mark lacks was added by later code.
        is_alike = all(measured_with.get(key, value) == value for key, value in self.measured_with.items())
        return is_alike and (self.name, self.maximize) == (name, maximize)


def measured_with(config: Mapping[str, Any], data_fingerprint: str) -> dict[str, Any]:
    settings = ((section, *item) for section in _MEASURING for item in config[section].items())
    return {"data": data_fingerprint} | {f"{s}.{name}": value for s, name, value in settings if name not in _SAME_SCORE}


def read_mark(store: Store, entry: Entry, series: int) -> Mark | None:
    return read_record(store, entry.folder + mark_name(series), Mark)


def write_mark(store: Store, entry: Entry, series: int, mark: Mark) -> None:
    store.write_json(entry.folder + mark_name(series), dataclasses.asdict(mark))


def describe_best(store: Store, entries: Sequence[Entry]) -> list[dict[str, Any]]:
    """The winner of each series, the present one first. `entries` come newest first."""
    marks = ((entry.step, read_mark(store, entry, series)) for series, entry in winners(entries).items())
    return [{"step": step, "name": m.name, "value": m.value, "maximize": m.maximize} for step, m in marks if m]
