"""Whether training with given settings may go on from what a run has stored. Nothing here writes to the run."""

import shlex

from genk8s_trainers.config import Config
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.causes import COMPLETE
from genk8s_trainers.runs.checkpoint_index import SAVED_MARKER
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.run import Run, is_script
from genk8s_trainers.runs.settings import (
    LENGTH_KEYS,
    Change,
    changed_fixed_keys,
    changes_between,
    latest_settings,
    listed,
    stages,
)

_EXACT_KEYS = ("train.global_batch", "train.micro_batch", "train.threads")


def check_resumable(run: Run, family: str, config: Config, is_named: bool = True) -> None:
    """Raise `UserError` if it may not. `is_named` is false for a default `--out`."""
    if run.exists() and run.family != family:
        raise UserError(f"{run.url} is a run of {run.family}, not of {family}. Choose another --out.")
    if is_script(family):
        _check_script(run, getattr(config, "args", []), is_named)
        return
    newest = run.checkpoints.newest()
    if newest is None:
        try:
            _check_is_new(run)
            return
        except UserError:
            # The other nodes of the same job may have stored its first checkpoint just now.
            if (newest := run.checkpoints.newest()) is None:
                raise
    is_exact = config.train.exact and newest.config["train"]["exact"]
    if fixed := changed_fixed_keys(newest.config, config, _EXACT_KEYS if is_exact else ()):
        raise UserError(
            f"{run.url} was trained with other settings: {listed(fixed)}.\n"
            "Resume it with the settings it had, or choose another --out."
        )
    changes = [change for change in changes_between(latest_settings(run) or {}, config) if change.affects_training]
    if not is_named and (unasked := [change for change in changes if not _is_extension(change)]):
        raise UserError(
            f"{run.url} exists, and was trained with other settings: {listed(unasked)}.\n"
            f"For a new run, give a new --out. To change this run from step {newest.step} on, add --out {run.url}."
        )
    if config.init.path and (unread := [change for change in changes if change.key.startswith("init.")]):
        raise UserError(
            f"{run.url} is at step {newest.step}, so it would never read {listed(unread)}. "
            "To begin from those weights, choose another --out."
        )
    same_length = all(change.key not in (*LENGTH_KEYS, "train.global_batch") for change in changes)
    check_length(run, config, newest, config.train.steps or (newest.total_steps if same_length else None))


def check_length(run: Run, config: Config, saved: Manifest, total_steps: int | None) -> None:
    """Refuse settings with which no step would be trained. Only the data tell the `total_steps` of some runs."""
    if total_steps is not None and total_steps < saved.step:
        key, value = ("train.steps", total_steps) if config.train.steps else ("train.epochs", config.train.epochs)
        raise UserError(
            f"{key}={value} ends before step {saved.step}, which {run.url} has reached. "
            "Raise it, or go back to an earlier step with `genk8s fork --step`."
        )
    if all(end is None or end > saved.step for end in (total_steps, config.train.stop_at)):
        return
    trained = stages(run.attempts(), saved)[-1].settings
    # A run that is cut short at its saved step, so as to finish it there, has no step left to train either.
    changes = [c for c in changes_between(trained, config) if c.affects_training and c.key not in LENGTH_KEYS]
    if changes:
        limit = (
            "train.stop_at" if total_steps != saved.step else "train.steps" if config.train.steps else "train.epochs"
        )
        raise UserError(
            f"{run.url} is at step {saved.step} already, so no step would be trained with {listed(changes)}.\n"
            f"Raise {limit} to go on with them, or choose another --out for a new run."
        )


def _check_script(run: Run, args: list[str], is_named: bool) -> None:
    if not run.exists():
        run.check_is_vacant()
    elif not is_named and (version := run.output.newest()) and version.advanced_in:
        wrote = (record.claim.config.get("args") for record in run.attempts() if record.number == version.advanced_in)
        if (before := next(wrote, None)) is not None and before != args:
            raise UserError(
                f"{run.url} exists, and holds the output of other arguments: {shlex.join(before)[:300] or 'none'}\n"
                f"For a new run, give a new --out. To go on from that output, add --out {run.url}."
            )


def _is_extension(change: Change) -> bool:
    return change.key in LENGTH_KEYS and None not in (change.old, change.new) and change.new > change.old


def _check_is_new(run: Run) -> None:
    """A run without a readable manifest may begin at step 0 only if it never had one."""
    attempts, entries = run.attempts(), run.checkpoints.entries()
    if damage := next((entry.damage for entry in entries if entry.damage), None):
        raise no_whole_checkpoint(damage)
    numbers = {record.number for record in attempts}
    if (
        SAVED_MARKER in run.store.children()
        or any(record.progress.start_step and record.claim.kept_step is None for record in attempts)
        or any(record.cause in COMPLETE for record in attempts)
        or any(entry.attempt not in numbers for entry in entries)
    ):
        raise UserError(
            f"{run.url} has trained before, and its checkpoints or their manifests are gone.\n"
            "Put checkpoints/ back whole, or start anew with another --out."
        )
    if not (run.exists() or attempts):
        run.check_is_vacant()
    if run.lacks_its_seed():
        raise UserError(f"The fork or import that began {run.url} did not finish. Run that command again.")


def no_whole_checkpoint(damage: str) -> UserError:
    return UserError(
        f"No checkpoint of this run is whole: {damage}\nPut the file back, or start anew with another --out."
    )
