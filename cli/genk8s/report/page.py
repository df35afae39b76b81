"""Gathering what the page shows, and filling its template."""

import collections
import dataclasses
import json
import time
from collections.abc import Sequence
from typing import Any

import jinja2

from genk8s.report import curves
from genk8s.report.previews import Preview, previews_of
from genk8s.terminal.run_summary import describe_output
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.secrets import mask_values
from genk8s_trainers.utils.formatting import duration

_NOT_CURVES = {"step", "time", "attempt"}
_LAST_CURVES = ("grad_norm", "lr", "step_seconds")


@dataclasses.dataclass
class _Shown:
    name: str
    summary: dict[str, Any]
    series: dict[str, curves.Series]
    settings: dict[str, str]
    previews: dict[str, list[Preview]]


def render(runs: Sequence[Run]) -> str:
    names = [run.name for run in runs]
    shown = [_gather(run, run.name if names.count(run.name) == 1 else run.url) for run in runs]
    keys = dict.fromkeys(key for run in shown for key in run.settings)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("genk8s.report", ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": duration, "moment": _moment, "value": _value, "output": describe_output}
    return environment.get_template("page.html").render(
        runs=shown,
        charts=_charts(shown),
        frame=curves,
        differing=[key for key in keys if len({run.settings.get(key) for run in shown}) > 1],
        now=time.time(),
    )


def _gather(run: Run, name: str) -> _Shown:
    summary = mask_values(summarize(run))
    settings = {key: _value(value) for key, value in summary["settings"].items()}
    series: dict[str, curves.Series] = collections.defaultdict(curves.Series)
    for row in run.stream_history():
        for scalar in row.keys() - _NOT_CURVES:
            series[scalar].add(row["step"], row[scalar])
    return _Shown(name, summary, series, settings, previews_of(run))


def _charts(runs: Sequence[_Shown]) -> list[curves.Chart]:
    names = {name for run in runs for name in run.series}
    ordered = sorted(names, key=lambda name: (name != "loss", name in _LAST_CURVES, name))
    return [curves.chart(name, [run.series[name] for run in runs]) for name in ordered]


def _value(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
