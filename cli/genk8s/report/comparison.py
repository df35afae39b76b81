"""What the report knows of each run, and how the runs rank."""

import collections
import dataclasses
import json
import posixpath
from collections.abc import Mapping, Sequence
from typing import Any

from genk8s.report.curves import Series
from genk8s.report.previews import Preview
from genk8s_trainers.config.best import is_higher_better
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.goodput import PARTS
from genk8s_trainers.runs.scores import BY_COMMAND, DURING_TRAINING, MAIN_SCORES, full_name, stream_scores
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.secrets import mask, mask_values
from genk8s_trainers.store import DamagedError
from genk8s_trainers.store.records import read_all
from genk8s_trainers.utils.progress import Progress

_POINTS_IN_A_CHART, _FEWEST_POINTS, _MOST_POINTS = 16_000, 64, 600
_MOST_SCORE_COLUMNS = 4
_LAST_CURVES = ("grad_norm", "lr", "step_seconds")


@dataclasses.dataclass
class Compared:
    run: Run
    name: str
    summary: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Empty if there is a `fault`."""
    fault: str | None = None
    series: dict[str, Series] = dataclasses.field(default_factory=dict)
    previews: dict[str, list[Preview]] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.summary.get("settings", {}))

    def latest(self, score: str | None) -> float | None:
        return self.series[score].last_value if score in self.series else None


class Comparison:
    def __init__(
        self,
        runs: Sequence[Run],
        metric: str | None,
        maximize: bool | None,
        progress: Progress | None = None,
        sweep: Mapping[str, Any] | None = None,
    ) -> None:
        """Runs rank by the latest value of `metric`. By default that is the best-known score that most of them have.

        The trials of a `sweep`, given by its summary, rank as in that sweep unless another metric is asked for.
        """
        self.sweep = sweep
        points, done = min(max(_POINTS_IN_A_CHART // len(runs), _FEWEST_POINTS), _MOST_POINTS), []

        def read(named: tuple[Run, str]) -> Compared:
            done.append(compared := _read(*named, points, may_fail=len(runs) > 1))
            if progress:
                progress(len(done), len(runs))
            return compared

        found = read_all(read, zip(runs, _names_of(runs), strict=True))
        having = collections.Counter(name for run in found for name in run.series)
        kept_by = {best["name"]: best["maximize"] for run in found if (best := run.summary.get("best"))}
        own = sweep and full_name(sweep["metric"], having)
        if sweep and own:
            metric, kept_by[own] = metric or own, sweep["maximize"]
        if metric is None:
            self.metric = max(filter(having.get, (*kept_by, *MAIN_SCORES)), key=having.__getitem__, default=None)
        else:
            self.metric = full_name(metric, having)
            # Runs that have only just begun have no score to choose from.
            if having and not self.metric:
                raise unknown("score", metric, sorted(having))
        name = self.metric or ""
        self.maximize: bool = kept_by.get(name, is_higher_better(name)) if maximize is None else maximize
        self.runs = sorted(found, key=self._place)
        self.ranks_by_rung = False
        if sweep and (self.metric, self.maximize) == (own, sweep["maximize"]):
            places = {trial["run"]: place for place, trial in enumerate(sweep["trials"])}
            self.runs.sort(key=lambda run: places.get(run.run.url, len(places)))
            self.ranks_by_rung = sweep["rungs"] > 1
        self.scores = sorted(having, key=self._importance)
        """Every score, the most telling first."""

    @property
    def curves(self) -> list[str]:
        """The scores in the order of their charts. One that each run has only once makes a poor curve."""
        is_single = {
            name for name in self.scores if all(run.series[name].count == 1 for run in self.runs if name in run.series)
        }
        return sorted(self.scores, key=lambda name: name in is_single)

    @property
    def goodput(self) -> dict[str, float]:
        """Each part's share of the device time of all the runs. Empty if they have had none."""
        spent = [run.summary["goodput"]["device_seconds"] for run in self.runs if run.summary]
        total = sum(sum(parts.values()) for parts in spent)
        return {part: sum(parts[part] for parts in spent) / total for part in PARTS} if total else {}

    @property
    def columns(self) -> list[str]:
        """The scores in the table."""
        main = (name for name in self.scores if name in (self.metric, "loss") or _is_evaluated(name))
        return list(main)[:_MOST_SCORE_COLUMNS]

    @property
    def differing(self) -> list[str]:
        """The settings that have several values among the runs that have them."""
        values = collections.defaultdict(set)
        for key, value in (item for run in self.runs for item in run.settings.items()):
            values[key].add(json.dumps(value, sort_keys=True))
        if self.sweep and "train.stop_at" not in self.sweep["trials"][0]["settings"]:
            # It only says which rung a trial has reached.
            values.pop("train.stop_at", None)
        return [key for key, distinct in values.items() if len(distinct) > 1]

    def _place(self, run: Compared) -> tuple[bool, float]:
        value = run.latest(self.metric)
        return value is None, (value or 0.0) * (-1 if self.maximize else 1)

    def _importance(self, name: str) -> tuple[Any, ...]:
        known = name != self.metric, name != "loss", name not in MAIN_SCORES
        return *known, not _is_evaluated(name), name in _LAST_CURVES, name


def _is_evaluated(name: str) -> bool:
    return name.startswith((DURING_TRAINING, BY_COMMAND))


def _names_of(runs: Sequence[Run]) -> list[str]:
    """The last part of each location, or if those are not distinct, all that the locations do not share."""
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        shared = posixpath.commonprefix([run.url.split("/")[:-1] for run in runs])
        names = ["/".join(run.url.split("/")[len(shared) :]) for run in runs]
    return list(map(mask, names))


def _read(run: Run, name: str, points: int, may_fail: bool) -> Compared:
    series: dict[str, Series] = collections.defaultdict(lambda: Series(points))
    try:
        summary = mask_values(summarize(run))
        for score, step, value in stream_scores(run):
            series[score].add(step, value)
    except (DamagedError, UserError, TypeError, KeyError, ValueError, AttributeError) as error:
        if not may_fail:
            raise
        is_explained = isinstance(error, DamagedError | UserError)
        return Compared(
            run, name, fault=mask(str(error)) if is_explained else "A record has a field of the wrong kind."
        )
    return Compared(run, name, summary, None, {mask(score): each for score, each in series.items()})
