"""What `genk8s inspect` reports of a sweep."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.run import BEING_DELETED, Outcome
from genk8s_trainers.store.records import read_all
from genk8s_trainers.sweeps.halving import Result, Results, Verdict
from genk8s_trainers.sweeps.record import Definition, Sweep, trial_name


def summarize_sweep(sweep: Sweep) -> dict[str, Any]:
    """`trials` come best first. Only the runs of claimed trials are read, so a large sweep takes few requests."""
    if (definition := sweep.definition()) is None:
        raise UserError(f"There is no sweep at {sweep.url}. Give the folder or s3:// URL that was its --out.")
    results, is_live = sweep.results(), sweep.leases.seem_live()
    standing, latest = definition.standing(results), dict[int, tuple[int, Result]]()
    for (rung, trial), result in sorted(results.items(), key=lambda item: item[0]):
        latest[trial] = rung, result
    claimed = [trial for trial in sweep.claimed() if trial < len(definition.trials)] if is_live else []
    steps = dict(zip(claimed, read_all(lambda trial: _step_of(sweep, trial), claimed), strict=True))

    def describe(trial: int) -> dict[str, Any]:
        rung, result = latest.get(trial, (-1, Result("", None)))
        state = result.verdict
        if trial in claimed or trial in standing.pending:
            state = "running" if trial in claimed else "waiting"
        elif result.value is not None:
            is_undecided = rung == standing.rung and standing.pending
            state = "finished" if rung == definition.rungs - 1 else "waiting" if is_undecided else "stopped"
        return {
            "trial": trial,
            "run": sweep.url_of(trial),
            "state": state or "waiting",
            "step": result.step,
            "live_step": steps.get(trial),
            "value": result.value,
            "settings": definition.trials[trial].settings,
            "reason": result.reason,
        }

    trials = [describe(trial) for trial in standing.order]
    best = next((trial for trial in trials if trial["value"] is not None), None)
    changes = list(_changes(definition, results))
    if best and best["state"] == "finished" and (change := _fate_of(sweep, best, latest[best["trial"]][1])):
        changes.append(change)
    state = "running" if is_live else "interrupted"
    if not standing.pending:
        state = "finished" if best else "failed"
    return {
        "sweep": sweep.url,
        "name": sweep.name,
        "family": definition.family,
        "state": state,
        "metric": definition.metric,
        "maximize": definition.maximize,
        "vary": definition.vary,
        "rung": standing.rung + 1,
        "rungs": definition.rungs,
        "created": definition.created,
        "steps": sum(trial["live_step"] or trial["step"] or 0 for trial in trials),
        "changes": changes,
        "counts": dict(collections.Counter(trial["state"] for trial in trials)),
        "best": best,
        "trials": trials,
    }


def outcome_of(summary: dict[str, Any]) -> Outcome:
    """Of a sweep that is over."""
    if summary["best"] is None:
        first = min(summary["trials"], key=lambda trial: trial["trial"])
        return Outcome(False, f"No trial has a score. Trial {trial_name(first['trial'])}: {first['reason']}")
    return Outcome(True, f"The best is {describe_best(summary)}.")


def describe_counts(summary: Mapping[str, Any]) -> str:
    return ", ".join(f"{count} {state}" for state, count in summary["counts"].items())


def describe_best(summary: Mapping[str, Any]) -> str:
    best = summary["best"]
    values = " ".join(f"{key}={value}" for key, value in best["settings"].items())
    score = f"{summary['metric']} {best['value']:.6g} at step {best['step']}"
    return f"trial {trial_name(best['trial'])}, with {score}: {values}"


def _changes(definition: Definition, results: Results) -> Iterator[str]:
    scored = [result for result in results.values() if result.verdict == Verdict.SCORED]
    if (versions := len({result.code for result in scored})) > 1:
        yield f"The trials were trained with {versions} versions of the code, so their scores may not compare."
    is_meant = any(key.startswith(("data.", "train.seed")) for key in definition.trials[0].settings)
    if (versions := len({result.data for result in scored})) > 1 and not is_meant:
        yield f"The trials were trained on {versions} versions of the data, so their scores may not compare."


def _fate_of(sweep: Sweep, best: dict[str, Any], result: Result) -> str | None:
    """Users go on to use the winner's run, so they must know if it is no longer what was scored."""
    run = sweep.run_of(best["trial"])
    if not (header := run.stored_header()) or header.get(BEING_DELETED):
        best["state"] = "deleted"
        return "The best trial's run has been deleted."
    if (
        result.weights_sha256
        and (newest := run.checkpoints.newest())
        and newest.weights_sha256 != result.weights_sha256
    ):
        best["state"] = "changed"
        return (
            f"The best trial has been trained on since, to step {newest.step}. Its score is that of step {result.step}."
        )
    return None


def _step_of(sweep: Sweep, trial: int) -> int | None:
    return next((r.progress.step for r in reversed(sweep.run_of(trial).attempts()) if r.progress.step), None)
