"""Choosing a stored checkpoint, and beginning a new run from it."""

import dataclasses
import time

from genk8s_trainers.config import Config
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import begin_seeded_run
from genk8s_trainers.runs.manifest import SNAPSHOTS, Manifest
from genk8s_trainers.runs.run import Run, changed_fixed_keys


def checkpoint_at(run: Run, step: int | None) -> Manifest:
    """The good checkpoint of `step`, or else its snapshot. With None, the newest checkpoint."""
    family = run.family
    good = run.checkpoints.good()
    for manifest in good:
        if step in (None, manifest.step):
            return manifest
    snapshots = run.snapshots.good()
    for manifest in snapshots:
        if step == manifest.step:
            return manifest
    steps = _steps_of(good) + (f"; and snapshots of {_steps_of(snapshots)}" if snapshots else "")
    wanted = "yet" if step is None else f"of step {step}"
    raise UserError(f"The {family} run at {run.url} has no good checkpoint {wanted}. It has: {steps}.")


def _steps_of(manifests: list[Manifest]) -> str:
    return ", ".join(map(str, sorted({manifest.step for manifest in manifests}))) or "none"


def fork(source: Run, manifest: Manifest, config: Config, target: Run) -> None:
    """Copy one checkpoint, optimiser included, to a new run that goes on with `config`."""
    if manifest.kind == SNAPSHOTS:
        raise UserError(
            f"Step {manifest.step} is only a snapshot, without the optimiser. Fork a whole checkpoint "
            f"({_steps_of(source.checkpoints.good())}), or fine-tune with init.path={source.url} "
            f"init.step={manifest.step}."
        )
    if changed := changed_fixed_keys(manifest.config, config):
        raise UserError(f"A fork keeps the weights, so it cannot change {', '.join(changed)}. Start a new run instead.")
    if config.init.path and config.init.path != manifest.config.get("init", {}).get("path"):
        raise UserError("A fork keeps the weights, so it never reads init.path. Leave that out, or start a new run.")
    attempt = begin_seeded_run(target, source.family, config)
    copy = dataclasses.replace(
        manifest,
        attempt=attempt.number,
        time=time.time(),
        keep=True,
        config=dataclasses.asdict(config),
        total_steps=config.train.steps,
    )
    for file in manifest.files:
        target.store.write(copy.folder + file.name, source.checkpoints.read_shard(manifest, file))
    target.checkpoints.commit(copy)
    attempt.end(Cause.FORKED)
