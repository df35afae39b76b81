"""A sweep's summary as text for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from genk8s.terminal.run_summary import printable
from genk8s.terminal.tables import table
from genk8s_trainers.sweeps.record import trial_name
from genk8s_trainers.sweeps.summary import describe_best, describe_counts

_MOST_TRIALS_SHOWN = 50
_MOST_REASONS_SHOWN = 5


def describe_sweep(summary: Mapping[str, Any]) -> str:
    trials = summary["trials"]
    lines = [f"{name + ':':<13}{value}" for name, value in _facts(summary)]
    heads = ["trial", "state", "step", summary["metric"], *trials[0]["settings"]]
    lines += ["", *table(heads, [_row(trial) for trial in trials[:_MOST_TRIALS_SHOWN]])]
    if len(trials) > _MOST_TRIALS_SHOWN:
        lines.append(f"and {len(trials) - _MOST_TRIALS_SHOWN} more (--json has all)")
    if troubled := [trial for trial in trials if trial["reason"]][:_MOST_REASONS_SHOWN]:
        lines += ["", *(f"Trial {trial_name(each['trial'])}: {' '.join(each['reason'].split())}" for each in troubled)]
    return printable("\n".join(lines))


def _facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "sweep", summary["sweep"]
    yield "family", summary["family"]
    is_halving = summary["rungs"] > 1 and summary["state"] in ("running", "interrupted")
    yield "state", summary["state"] + f", in rung {summary['rung']} of {summary['rungs']}" * is_halving
    yield "trials", f"{describe_counts(summary)}; {summary['steps']:,} steps in all"
    for change in summary["changes"]:
        yield "CHANGED", change
    if summary["best"]:
        yield "best" if summary["state"] == "finished" else "best so far", describe_best(summary)
        yield "its run", summary["best"]["run"]


def _row(trial: Mapping[str, Any]) -> list[object]:
    step = trial["step"]
    if trial["live_step"] not in (None, step):
        step = f"{step}, now {trial['live_step']}" if step else trial["live_step"]
    value = None if trial["value"] is None else f"{trial['value']:.6g}"
    return [trial_name(trial["trial"]), trial["state"], step, value, *map(str, trial["settings"].values())]
