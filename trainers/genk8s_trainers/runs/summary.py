"""What `genk8s inspect` reports of a run."""

import dataclasses
from typing import Any

from genk8s_trainers.config.settings import flatten
from genk8s_trainers.hardware.records import HardwareRecords
from genk8s_trainers.runs.attempts import AttemptRecord, Failure, evaluation_failures_of
from genk8s_trainers.runs.best import describe_best
from genk8s_trainers.runs.causes import COMPLETE, Cause
from genk8s_trainers.runs.checkpoint_index import Entry
from genk8s_trainers.runs.goodput import describe_goodput, goodput_of
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.retention import surplus
from genk8s_trainers.runs.run import Outcome, Run, is_script
from genk8s_trainers.runs.scores import eval_reports
from genk8s_trainers.runs.settings import SCRIPT_KEYS, change_log, latest_settings, stages

__all__ = ["describe_goodput", "state_of", "state_of_script", "summarize"]

_STATES: dict[str | None, str] = {
    None: "running",
    Cause.FINISHED: "finished",
    Cause.STOPPED: "stopped",
    Cause.FORKED: "stopped",
    Cause.IMPORTED: "stopped",
}


def summarize(run: Run) -> dict[str, Any]:
    family, attempts, entries = run.family, run.attempts(), run.checkpoints.entries()
    good = [entry for entry in entries if entry.is_good]
    newest = run.checkpoints.manifest(good[0]) if good else None
    snapshots = run.snapshots.entries()
    # Of a step that was trained twice, the later attempt's stands.
    kept = {entry.step: entry for entry in reversed(snapshots) if entry.is_good}
    outcome = run.outcome(attempts[-1].claim.job) if attempts else None
    state = state_of(attempts, outcome, newest)
    trained = stages(attempts, newest)
    settings = flatten(trained[-1].settings) if trained else latest_settings(run) or {}
    keep_last, keep_trail = settings.get("checkpoint.keep_last", len(good)), settings.get("checkpoint.keep_trail", True)
    only_held = [entry for entry in surplus(entries, keep_last, keep_trail) if entry.is_good and entry.is_held]
    latest_first = [record.progress for record in reversed(attempts)]
    metrics = next((progress.metrics for progress in latest_first if progress.metrics), {})
    total_steps = next((progress.total_steps for progress in latest_first if progress.total_steps), None)
    reason = outcome.message if outcome and not outcome.succeeded else None
    if state == "diverged" and attempts[-1].failure:
        reason = attempts[-1].failure.message
    failure = _first_failure(attempts) or (Failure(reason) if reason else None)
    best = describe_best(run.store, entries)
    summary = {
        "run": run.url,
        "family": family,
        "state": state,
        "reason": reason,
        "step": newest.step if newest else None,
        "total_steps": total_steps or (newest.total_steps if newest else None),
        "seconds_left": _seconds_left(attempts[-1]) if state == "running" else None,
        "weights_sha256": newest.weights_sha256 if newest else None,
        "checkpoints": [_describe_stored(entry) for entry in reversed(good) if entry not in only_held],
        "best": next(iter(best), None),
        "earlier_best": best[1:],
        "held_checkpoints": [_describe_stored(entry) for entry in reversed(only_held)],
        "snapshots": [_describe_stored(kept[step]) for step in sorted(kept)],
        "damaged_checkpoints": [
            {"step": entry.step, "damage": entry.damage} for entry in entries + snapshots if entry.damage
        ],
        "checkpoint_failures": sum(progress.checkpoint_failures for progress in latest_first),
        "checkpoint_error": latest_first[0].checkpoint_error if attempts else None,
        "evaluation_failures": evaluation_failures_of(attempts),
        "evaluation_errors": latest_first[0].evaluation_errors if attempts else {},
        "metrics": metrics,
        "evaluations": eval_reports(run.store),
        "settings": settings,
        "changes": change_log(trained),
        "attempts": [_describe_attempt(record) for record in attempts],
        "error": dataclasses.asdict(failure) if failure else None,
        "goodput": goodput_of(attempts),
        "nodes": HardwareRecords(run.store, attempts[-1].claim.job).describe() if attempts else [],
        "network": _network_of(attempts),
    }
    return summary | _of_script(run, attempts, outcome) if is_script(family) else summary


def _of_script(run: Run, attempts: list[AttemptRecord], outcome: Outcome | None) -> dict[str, Any]:
    """A script has arguments and output in the place of steps and checkpoints."""
    settings, version = flatten(attempts[-1].claim.config) if attempts else {}, run.output.newest()
    stored = None
    if version and version.files:
        stored = {"files": len(version.files), "bytes": version.size, "time": version.time}
    return {
        "state": state_of_script(attempts, outcome),
        "settings": {key: settings[key] for key in ("args", *SCRIPT_KEYS) if key in settings},
        "changes": [],
        "attempts": [_describe_attempt(record) | {"args": record.claim.config.get("args")} for record in attempts],
        "output": stored,
    }


def state_of_script(attempts: list[AttemptRecord], outcome: Outcome | None) -> str:
    if outcome:
        return "finished" if outcome.succeeded else "failed"
    return _STATES.get(attempts[-1].cause, "interrupted") if attempts else "interrupted"


def state_of(attempts: list[AttemptRecord], outcome: Outcome | None, newest: Manifest | None) -> str:
    last = attempts[-1] if attempts else None
    if last and last.cause == Cause.DIVERGED:
        return "diverged"
    if outcome and not outcome.succeeded:
        return "failed"
    # A run whose last checkpoint is lost or damaged has steps to train again.
    if last is None or (last.cause in COMPLETE and (newest is None or newest.step < (last.progress.step or 0))):
        return "interrupted"
    return _STATES.get(last.cause, "interrupted")


def _first_failure(attempts: list[AttemptRecord]) -> Failure | None:
    """The first of the latest series of failures. Later ones usually follow from it, and earlier ones are over."""
    first = None
    for record in reversed(attempts):
        if first and not record.failure:
            break
        first = record.failure
    return first


def _network_of(attempts: list[AttemptRecord]) -> dict[str, Any] | None:
    """The latest job's, since another may have run elsewhere."""
    own = (record for record in reversed(attempts) if record.claim.job == attempts[-1].claim.job)
    return next((record.progress.network for record in own if record.progress.network), None)


def _seconds_left(record: AttemptRecord) -> float | None:
    progress = record.progress
    pace: float | None = progress.metrics.get("step_seconds")
    if pace is None or progress.total_steps is None or progress.step is None:
        return None
    last_step = min(progress.total_steps, record.claim.config["train"]["stop_at"] or progress.total_steps)
    return pace * max(0, int(last_step) - progress.step)


def _describe_stored(entry: Entry) -> dict[str, Any]:
    facts = {name: getattr(entry.info, name) for name in ("bytes", "time", "weights_sha256")}
    return {"step": entry.step, "attempt": entry.attempt} | facts


def _describe_attempt(record: AttemptRecord) -> dict[str, Any]:
    return {
        "number": record.number,
        "job": record.claim.job,
        "world_size": record.claim.world_size,
        "start_step": record.progress.start_step,
        "end_step": record.progress.step,
        "started": record.claim.started,
        "ended": record.last_seen if record.cause else None,
        "cause": record.cause,
        "code_version": record.claim.code_version,
        "code": record.claim.code,
        "error": dataclasses.asdict(record.failure) if record.failure else None,
    }
