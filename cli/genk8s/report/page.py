"""Filling the page's template. Its script draws the charts from the data that the page holds."""

import base64
import hashlib
import json
import time
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from genk8s.report.comparison import Compared, Comparison
from genk8s.report.previews import MOST_STEPS, previews_of
from genk8s.terminal.run_summary import describe_output, describe_scores, describe_scoring
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.utils.formatting import duration
from genk8s_trainers.utils.progress import Progress

MOST_RUNS = 1000
_MOST_RUNS_OVER_TIME = 4
"""More runs than this show only their latest previews."""
_PREVIEW_BYTES = 48 * 2**20
_SCRIPTS = ("scales.js", "charts.js", "page.js")


def render(
    runs: Sequence[Run],
    metric: str | None = None,
    maximize: bool | None = None,
    progress: Progress | None = None,
    sweep: Mapping[str, Any] | None = None,
) -> str:
    if len(runs) > MOST_RUNS:
        raise UserError(f"A report takes up to {MOST_RUNS:,} runs, not {len(runs):,}. Give a narrower prefix.")
    comparison = Comparison(runs, metric, maximize, progress, sweep)
    is_over_time = len(runs) <= _MOST_RUNS_OVER_TIME
    left_out = _add_previews(comparison.runs, MOST_STEPS if is_over_time else 1)
    script = "".join(resources.files(__package__).joinpath(name).read_text(encoding="utf-8") for name in _SCRIPTS)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("genk8s.report", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"duration": duration, "moment": _moment, "value": _value, "output": describe_output}
    environment.filters |= {"scores": describe_scores, "scoring": describe_scoring}
    return environment.get_template("page.html").render(
        comparison=comparison,
        runs=comparison.runs,
        data=_data(comparison),
        preview_names=dict.fromkeys(name for run in comparison.runs for name in run.previews),
        is_over_time=is_over_time,
        without_previews=left_out,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        now=time.time(),
    )


def _add_previews(runs: Sequence[Compared], most_steps: int) -> int:
    """Give the runs their previews, the best first, until the page is full. Returns how many go without."""
    size = 0
    for number, run in enumerate(runs):
        if size > _PREVIEW_BYTES:
            return len(runs) - number
        run.previews = {} if run.fault else previews_of(run.run, most_steps)
        size += sum(len(preview.content) for previews in run.previews.values() for preview in previews)
    return 0


def _data(comparison: Comparison) -> dict[str, Any]:
    """A run is known by its place in the ranking. No text of the user's becomes a key."""
    runs, metric = comparison.runs, comparison.metric
    settings = [run.settings for run in runs]
    return {
        "names": [run.name for run in runs],
        "metric": metric,
        "values": [run.latest(metric) for run in runs],
        "curves": [
            {"title": name, "lines": [run.series[name].to_json() if name in run.series else None for run in runs]}
            for name in comparison.curves
        ],
        "settings": [
            {"title": key, "values": [_value(own[key]) if key in own else None for own in settings]}
            for key in comparison.differing
        ],
    }


def _value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
