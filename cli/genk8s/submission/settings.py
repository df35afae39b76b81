"""A job's config at the desk, resolved as its pods will resolve it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from genk8s.submission.work import METRICS_PORT, Work
from genk8s_trainers.config import Config
from genk8s_trainers.config.files import read_config_file
from genk8s_trainers.config.merge import merge, parse_overrides
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.family import MAIN_PRESET, find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.store import is_remote


def resolve(work: Work, base: Mapping[str, Any] | None, config_file: Path | None = None) -> Config:
    """The checked config. `base` holds the settings of a fork or an import, which stand in for a preset."""
    family = find_family(work.family_at_desk)
    if base and not work.preset:
        from_file = read_config_file(config_file) if config_file else {}
        config = merge(family.schema, base, from_file, parse_overrides(work.overrides))
    else:
        config = family.resolve(work.preset or MAIN_PRESET, config_file, work.overrides)
    if work.trains:
        config.check_world_size(work.max_nodes * work.procs)
    if config.train.device == "cuda" and not work.gpus:
        raise UserError("train.device=cuda needs GPUs, and the job asks for none. Add --gpus.")
    return config


def with_checked_settings(work: Work, config_file: Path | None) -> Work:
    """Check the config. A pod cannot read the file, so what it sets travels as overrides."""
    try:
        config = resolve(work, None, config_file)
    except UserError:
        # Settings that do not suit the main preset may suit a fork. Only then is the store worth asking this early.
        if work.preset or not (base := _stored_base(work.out)):
            raise
        config = resolve(work, base, config_file)

    values = flatten(dataclasses.asdict(config))
    in_file = flatten(read_config_file(config_file)) if config_file else {}
    given = {key: _as_override(values[key]) for key in in_file if key in values} | parse_overrides(work.overrides)
    if "metrics.port" in given or config.metrics.port != METRICS_PORT:
        # The pod's port is declared from this override, by the chart too.
        given["metrics.port"] = _as_override(config.metrics.port)
    return dataclasses.replace(work, overrides=[f"{key}={value}" for key, value in given.items()])


def _stored_base(out: str) -> dict[str, Any] | None:
    if is_remote(out):
        with contextlib.suppress(Genk8sError):
            return Run(out, retry_seconds=0).base_config()
    return None


def _as_override(value: str | float | Sequence[Any] | None) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
