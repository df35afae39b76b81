"""Resolve a job's config before submission, in the same way as its pods will."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genk8s.submission.flags import Flags
from genk8s.submission.job_spec import METRICS_PORT, JobSpec
from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import with_file
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.family.run_spec import may_choose_micro_batch
from genk8s_trainers.family.script import find_script, refuse_family_options
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.run import is_script
from genk8s_trainers.runs.settings import latest_settings
from genk8s_trainers.store import is_remote


def resolve(spec: JobSpec, own: Mapping[str, Any] | None, config_file: Path | None = None) -> Config:
    """The checked config. `own` holds the settings of the run, if that exists already."""
    if spec.is_script:
        refuse_family_options(spec.preset, config_file)
        return find_script(spec.local_family).configure(spec.overrides, spec.args)
    config = find_family(spec.local_family).resolve(spec.preset or MAIN_PRESET, config_file, spec.overrides, own)
    if spec.trains:
        if may_choose_micro_batch(own, config_file, spec.overrides):
            config.train.cut_for(spec.max_nodes * spec.procs)
        config.check_world_size(spec.max_nodes * spec.procs)
    fit_to_devices(config, spec)
    return config


def fit_to_devices(config: Config, spec: JobSpec) -> None:
    if config.train.device == "cuda" and not spec.gpus:
        raise UserError("train.device=cuda needs GPUs, and the job asks for none. Add --gpus.")
    config.train.use_gpus(spec.gpus)


def with_checked_settings(spec: JobSpec, config_file: Path | None) -> JobSpec:
    """Check the config. A pod cannot read the file, so what it sets travels as overrides."""
    try:
        config = resolve(spec, None, config_file)
    except UserError:
        # Settings that conflict with the preset may be valid for the existing run, so try again with the run's own.
        if spec.is_script or not (spec.trains and (own := stored_settings(spec))):
            raise
        config = resolve(spec, own, config_file)

    given = with_file(config, config_file, spec.overrides)
    if "metrics.port" in given or config.metrics.port != METRICS_PORT:
        # Both the scheduler and the chart take the container's metrics port from this override.
        given["metrics.port"] = json.dumps(config.metrics.port)
    return dataclasses.replace(spec, overrides=[f"{key}={value}" for key, value in given.items()])


def training_spec(flags: Flags, family: str, overrides: Sequence[str], args: Sequence[str] = ()) -> JobSpec:
    """`args` followed `--`. They are a script's own arguments, or more overrides of a family."""
    if is_script(family):
        spec = dataclasses.replace(flags.to_spec(family, overrides), args=list(args))
    else:
        spec = flags.to_spec(family, [*overrides, *args])
    return with_checked_settings(spec, flags.config_file)


def stored_settings(spec: JobSpec) -> dict[str, Any] | None:
    if is_remote(spec.out):
        with contextlib.suppress(Genk8sError):
            return latest_settings(Run(spec.out, retry_seconds=0), spec.family)
    return None
