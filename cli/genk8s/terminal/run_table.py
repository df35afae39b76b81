"""The list of runs, and what deleting one would free, as text for a terminal."""

import collections
import json
from collections.abc import Sequence
from typing import Any

from genk8s.selecting import FIELDS, Column
from genk8s.terminal.run_summary import printable
from genk8s_trainers.runs.catalogue import Listing
from genk8s_trainers.runs.deletion import Deletion
from genk8s_trainers.sweeps.deletion import SweepDeletion
from genk8s_trainers.utils.formatting import binary_size, counted, duration, some_of

_UNREADABLE = ("damaged", "newer", "deleting")
_LONGEST_VALUE = 40
_LARGE_PARTS = ("checkpoints", "snapshots", "samples", "previews", "evaluations", "script-output", "compiled", "code")


def describe_runs(runs: Sequence[Listing], columns: Sequence[Column]) -> str:
    has_best = any(run.best for run in runs)
    rows = [
        ["RUN", "FAMILY", "STATE", "STEP", *(column.name for column in columns), *["BEST"] * has_best, "SIZE", "AGE"]
    ]
    for run in runs:
        step = "-" if run.step is None else f"{run.step}/{run.total_steps or '?'}"
        values = ["not finite" if run.scores.get(c.name, 0) is None else _text(c.of(run)) for c in columns]
        best = [f"{_text(run.best['value'])} at {run.best['step']}" if run.best else "-"] * has_best
        size = "-" if run.bytes is None else binary_size(run.bytes)
        age = "-" if run.updated is None else duration(max(0.0, FIELDS["age"](run)))
        rows.append([run.name, run.family or "-", run.state, step, *values, *best, size, age])
    faults = [_line(f"{run.name}: {run.reason}") for run in runs if run.state in _UNREADABLE]
    return "\n".join([*_aligned(rows), *[""] * bool(faults), *faults])


def describe_deletion(deletion: Deletion | SweepDeletion) -> str:
    parts, files = collections.defaultdict(list), list(deletion.files.items())
    if isinstance(deletion, SweepDeletion):
        title = f"{deletion.sweep.url}, a sweep with {counted(len(deletion.trials), 'run')}:"
        files += [file for trial in deletion.trials for file in trial.files.items()]
    else:
        title = f"{deletion.run.url}, a run of {deletion.header['family']}:"
    for key, size in files:
        top = key.partition("/")[0]
        parts[top if top in _LARGE_PARTS else "records and logs"].append(size)
    largest_first = sorted(parts.items(), key=lambda part: -sum(part[1]))
    rows = [["", part, binary_size(sum(sizes)), counted(len(sizes), "file")] for part, sizes in largest_first]
    lines = [_line(title), *_aligned(rows)]
    if others := deletion.others:
        kept = counted(len(others), "file or link", "files or links")
        lines.append(_line(f"  Keeps {kept} not known to be from genk8s: {some_of(others)}"))
    return "\n".join(lines)


def _aligned(rows: list[list[str]]) -> list[str]:
    cells = [list(map(_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _text(value: Any) -> str:
    if value is None or isinstance(value, float):
        return "-" if value is None else f"{value:.4g}"
    text = _line(value if isinstance(value, str) else json.dumps(value))
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
