"""A run's summary as text for a terminal."""

import re
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

from genk8s.terminal.hardware import hardware_facts
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.runs.goodput import describe_goodput
from genk8s_trainers.runs.settings import Change
from genk8s_trainers.secrets import mask
from genk8s_trainers.utils.formatting import counted, duration

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_CHECKPOINTS_SHOWN = 12
_MAIN_SETTINGS = (
    "train.seed",
    "train.epochs",
    "train.global_batch",
    "optim.name",
    "optim.lr",
    "ema.decay",
    "data.path",
)


def printable(text: str) -> str:
    """Mask secrets, and replace control characters so that stored text cannot send escape sequences to the terminal."""
    return _CONTROL_CHARACTERS.sub("?", mask(text))


def note(text: str) -> None:
    """Print a remark to stderr, so that it stays out of output that may be piped."""
    print(printable(f"genk8s: {text}"), file=sys.stderr, flush=True)


def describe_run(summary: Mapping[str, Any]) -> str:
    lines = [f"{name + ':':<13}{value}" for name, value in _facts(summary)]
    lines += ["", "attempt  started              took      ranks  steps           ended by"]
    for attempt in summary["attempts"]:
        started = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(attempt["started"]))
        took = duration((attempt["ended"] or time.time()) - attempt["started"])
        steps = "-" if attempt["start_step"] is None else f"{attempt['start_step']}-{attempt['end_step']}"
        cause = attempt["cause"] or "(running)"
        lines.append(f"{attempt['number']:<9}{started:<21}{took:<10}{attempt['world_size']:<7}{steps:<16}{cause}")
    if (error := summary["error"]) and summary["state"] != "diverged":
        place = "".join(f", {name} {error[name]}" for name in ("rank", "step") if error[name] is not None)
        lines += ["", f"First error{place}: {error['message']}", error["traceback"]]
    return printable("\n".join(lines).rstrip())


def _facts(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "run", summary["run"]
    yield "script" if "output" in summary else "family", summary["family"]
    left = f", {duration(summary['seconds_left'])} left" if summary["seconds_left"] is not None else ""
    yield "state", summary["state"] + left + (f": {summary['reason']}" if summary["reason"] else "")
    yield from hardware_facts(summary["network"], summary["nodes"])
    if "output" in summary:
        yield from _facts_of_script(summary)
        return
    if summary["step"] is None:
        yield "saved step", "none yet"
    else:
        yield "saved step", f"{summary['step']} of {summary['total_steps'] or '?'}"
        yield "weights", f"sha256 {summary['weights_sha256']}"
    for kind in ("checkpoints", "snapshots"):
        if steps := [str(stored["step"]) for stored in summary[kind]]:
            yield kind, "..., " * (len(steps) > _MOST_CHECKPOINTS_SHOWN) + ", ".join(steps[-_MOST_CHECKPOINTS_SHOWN:])
    for best in filter(None, (summary["best"], *summary["earlier_best"])):
        score = f"the {'highest' if best['maximize'] else 'lowest'} {best['name']}, {_number(best['value'])}"
        yield "best" if best is summary["best"] else "was best", f"step {best['step']}, with {score}"
    if held := summary["held_checkpoints"]:
        listed = ", ".join(str(stored["step"]) for stored in held)
        yield "held", f"{listed}: kept for a command, job or run that uses them"
    for damaged in summary["damaged_checkpoints"]:
        yield "DAMAGED", f"step {damaged['step']}: {damaged['damage']}"
    if summary["checkpoint_failures"]:
        latest = summary["checkpoint_error"] or "A later one succeeded."
        yield "FAILED", f"{counted(summary['checkpoint_failures'], 'save')}. {latest}"
    for kind, count in summary["evaluation_failures"].items():
        if count:
            yield "FAILED", f"{counted(count, kind)}. {summary['evaluation_errors'].get(kind, 'Not the latest one.')}"
    if settings := summary["settings"]:
        shown = (key for key in _MAIN_SETTINGS if settings.get(key) is not None)
        yield "settings", f"{' '.join(f'{key}={settings[key]}' for key in shown)} (--json has all)"
    for change in summary["changes"]:
        yield "changed", f"at step {change['step']}: {Change(change['key'], change['old'], change['new'])}"
    if metrics := summary["metrics"]:
        yield "latest", describe_scores(metrics)
    for report in summary["evaluations"][-_MOST_CHECKPOINTS_SHOWN:]:
        yield (
            "scored",
            f"step {report['step']}{describe_scoring(report, settings)}: {describe_scores(report['scores'])}",
        )
    yield "goodput", describe_goodput(summary["goodput"])


def _facts_of_script(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    yield "arguments", shlex.join(summary["settings"].get("args", ())) or "none"
    yield "output", describe_output(summary["output"])
    if summary["checkpoint_error"]:
        yield "FAILED", f"Storing the output: {summary['checkpoint_error']}"


def describe_scores(scores: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {_number(value)}" for name, value in scores.items())


def describe_scoring(report: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """How a report of `genk8s eval` differs from the run's own settings and code, if it does."""
    used = flatten(report.get("settings", {}))
    changes = [f"{key}={value}" for key, value in used.items() if settings.get(key, value) != value]
    changes += ["changed code"] * bool(report.get("changed_code"))
    return f" with {', '.join(changes)}" if changes else ""


def describe_output(output: Mapping[str, Any] | None) -> str:
    if output is None:
        return "none stored"
    stored = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(output["time"]))
    return f"{counted(output['files'], 'file')}, {output['bytes']:,} bytes, stored {stored}"


def _number(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
