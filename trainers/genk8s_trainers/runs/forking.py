"""Choosing a stored checkpoint, and beginning a new run from it."""

import dataclasses
import shlex
import time

from genk8s_trainers.config import Config
from genk8s_trainers.config.best import BEST, WantedStep
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.checkpoint_index import CheckpointIndex
from genk8s_trainers.runs.claiming import begin_seeded_run
from genk8s_trainers.runs.manifest import SNAPSHOTS, Manifest
from genk8s_trainers.runs.retention import before_trouble, winners
from genk8s_trainers.runs.run import Run
from genk8s_trainers.runs.settings import changed_fixed_keys, changes_between, listed


def checkpoint_at(run: Run, step: WantedStep) -> Manifest:
    """The good checkpoint of `step`, or else its snapshot. With None, the newest checkpoint."""
    family = run.family
    if step == BEST:
        for entry in winners(run.checkpoints.entries()).values():
            return run.checkpoints.manifest(entry)
        raise UserError(
            f"The {family} run at {run.url} has no best checkpoint. It takes checkpoint.keep_best and one evaluation.\n"
            f"Give a step instead. It has: {_steps_of(run.checkpoints) or 'none'}."
        )
    for catalog in (run.checkpoints,) if step is None else (run.checkpoints, run.snapshots):
        for entry in catalog.entries():
            if entry.is_good and step in (None, entry.step):
                return catalog.manifest(entry)
    snapshots = _steps_of(run.snapshots)
    steps = (_steps_of(run.checkpoints) or "none") + (f"; and snapshots of {snapshots}" if snapshots else "")
    wanted = "yet" if step is None else f"of step {step}"
    raise UserError(f"The {family} run at {run.url} has no good checkpoint {wanted}. It has: {steps}.")


def _steps_of(catalog: CheckpointIndex) -> str:
    return ", ".join(map(str, sorted({entry.step for entry in catalog.entries() if entry.is_good})))


def way_back(run: Run, config: Config) -> str:
    """What to do about a run that has diverged."""
    earlier = before_trouble([entry for entry in run.checkpoints.entries() if entry.is_good])
    calmer = f"optim.lr={config.optim.lr / 2:.3g}"
    if not earlier:
        return (
            f"No checkpoint is from before that. Start anew with another --out and calmer settings, such as {calmer}."
        )
    lr = min(config.optim.lr / 2, run.checkpoints.manifest(earlier[0]).config["optim"]["lr"])
    command = ["genk8s", "fork", run.url, "--step", str(earlier[0].step), "--out", f"{run.url}-calmer"]
    return f"Go back with: {shlex.join(command)} optim.lr={lr:.3g}"


def fork(source: Run, manifest: Manifest, config: Config, target: Run) -> None:
    """Copy one checkpoint, optimiser included, to a new run that goes on with `config`."""
    if manifest.kind == SNAPSHOTS:
        raise UserError(
            f"Step {manifest.step} is only a snapshot, without the optimiser. Fork a whole checkpoint "
            f"({_steps_of(source.checkpoints) or 'none'}), or fine-tune with init.path={source.url} "
            f"init.step={manifest.step}."
        )
    if changed := changed_fixed_keys(manifest.config, config):
        raise UserError(f"A fork keeps the weights, so it cannot change {listed(changed)}. Start a new run instead.")
    changes = {change.key for change in changes_between(manifest.config, config)}
    if config.init.path and changes & {"init.path", "init.step"}:
        raise UserError("A fork keeps the weights, so it never reads init.path. Leave that out, or start a new run.")
    if config.train.steps is not None and config.train.steps < manifest.step:
        raise UserError(
            f"train.steps={config.train.steps} ends before step {manifest.step}. Raise it, or lower --step."
        )
    is_as_long = not changes & {"train.epochs", "train.global_batch"}
    with source.checkpoints.holding(manifest):
        attempt = begin_seeded_run(target, source.family, config, forked_from=manifest.config)
        copy = dataclasses.replace(
            manifest,
            attempt=attempt.number,
            time=time.time(),
            keep=True,
            config=dataclasses.asdict(config),
            total_steps=config.train.steps or (manifest.total_steps if is_as_long else None),
            data_fingerprint=None if config.data.allow_change else manifest.data_fingerprint,
        )
        for file in manifest.files:
            target.store.write(copy.folder + file.name, source.checkpoints.read_shard(manifest, file))
    target.checkpoints.commit(copy)
    attempt.end(Cause.FORKED)
