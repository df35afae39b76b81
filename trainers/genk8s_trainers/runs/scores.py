"""A run's scores by name and step.

A scalar of training has its own name, such as `loss`. An evaluation during training gives `eval/NAME`, and
`genk8s eval` gives `scored/NAME`. Those two stay apart because the command often uses more samples or other settings.
"""

import collections
import logging
import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from genk8s_trainers.runs.run import Run
from genk8s_trainers.store import DamagedError, Store
from genk8s_trainers.store.records import check_format, read_all

log = logging.getLogger(__name__)

DURING_TRAINING, BY_COMMAND = "eval/", "scored/"
REPORTS, REPORT_FORMAT = "evaluations/", 1
REPORT_KEY = re.compile(r"evaluations/\d{10}-\w{8}\.json")
NOT_SCORES = frozenset({"step", "time", "attempt"})
"""The fields of a row of the history that say when it was logged."""
MAIN_SCORES = ("eval/fid", "eval/fd_dinov2", "eval/loss", "scored/fid", "scored/fd_dinov2", "scored/loss", "loss")
"""Those that say most about a model, in that order."""
OF_EVERY_RUN = frozenset({"loss", "lr", "grad_norm", "step_seconds"})

Values = dict[int, float | None]
"""One score by step, in step order. None stands for a value that is not finite."""


def scores_of(run: Run, names: Collection[str] | None = None) -> dict[str, Values]:
    """The scores with these full names, or all. One that the run has never reported is left out."""
    found: dict[str, Values] = collections.defaultdict(dict)
    for name, step, value in stream_scores(run):
        if names is None or name in names:
            found[name][step] = value
    return dict(found)


def stream_scores(run: Run) -> Iterator[tuple[str, int, float | None]]:
    """Each score's name, step and value, with little memory. The values of one name come in step order."""
    for row in run.stream_history():
        for name, value in row.items():
            if name not in NOT_SCORES:
                yield name, row["step"], finite(value)
    yield from scores_in(eval_reports(run.store))


def scores_in(reports: Iterable[dict[str, Any]]) -> Iterator[tuple[str, int, float | None]]:
    """Of a step that was scored more than once, each score's last value stands."""
    values = {(name, report["step"]): value for report in reports for name, value in report["scores"].items()}
    return ((BY_COMMAND + name, step, finite(value)) for (name, step), value in values.items())


def eval_reports(store: Store, keys: Iterable[str] | None = None) -> list[dict[str, Any]]:
    """The reports of `genk8s eval`, by step and then by time. A caller that has listed the run gives its `keys`."""

    def read(key: str) -> dict[str, Any] | None:
        try:
            report = store.read_json(key)
        except DamagedError:
            report = {}
        if report is None:
            return None
        check_format(report.get("format", REPORT_FORMAT), REPORT_FORMAT, f"{store.url}/{key}")
        if isinstance(report.get("step"), int) and isinstance(report.get("scores"), dict):
            return report
        log.warning("%s/%s is damaged, and is ignored.", store.url, key)
        return None

    keys = (REPORTS + name for name in store.children(REPORTS)) if keys is None else keys
    reports = filter(None, read_all(read, filter(REPORT_KEY.fullmatch, keys)))
    return sorted(reports, key=lambda report: (report["step"], finite(report.get("time")) or 0.0))


def full_name(name: str, known: Collection[str]) -> str | None:
    """The score that a user means. `eval/` or `scored/` may be left out if no scalar of training has the name."""
    return next((full for full in (name, DURING_TRAINING + name, BY_COMMAND + name) if full in known), None)


def finite(value: object) -> float | None:
    return value if isinstance(value, int | float) and math.isfinite(value) else None
