"""Creating a sweep or taking it up, after every check that can come before training."""

import dataclasses
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from genk8s_trainers.config import Config
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.config.schema import InitConfig
from genk8s_trainers.errors import UserError, describe_error
from genk8s_trainers.family import find_family
from genk8s_trainers.inputs import check_inputs, training_inputs
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.runs.scores import DURING_TRAINING, OF_EVERY_RUN
from genk8s_trainers.store import is_remote
from genk8s_trainers.sweeps.record import Definition, Sweep
from genk8s_trainers.sweeps.request import OtherSweepError, Request

log = logging.getLogger(__name__)

_ONLY_AT_THE_END = 10**9


def plan(sweep: Sweep, request: Request) -> tuple[Definition, list[Config], bool]:
    """The sweep, each trial's config, and whether it is new. Nothing is written."""
    if stored := sweep.definition():
        try:
            return *request.define(stored, sweep.url), False
        except OtherSweepError:
            # Where no trial got as far as a checkpoint, the new command is the mended form of the old one.
            if sweep.has_trained() or any(result.step for result in sweep.results().values()):
                raise
    sweep.check_is_vacant()
    return *request.define(None, sweep.url), True


def begin(sweep: Sweep, request: Request, procs: int | None) -> Definition:
    stored = sweep.definition()
    definition, configs, is_new = plan(sweep, request)
    for config in configs:
        config.train.cut_for(procs or 1)
        config.check_world_size(procs or 1)
    if is_new:
        for config in with_distinct_inputs(configs):
            check_inputs(config)
        definition = _with_metric(definition, request)
        if not {"init.path", "init.step"} & definition.trials[0].settings.keys():
            definition.settings["init.step"] = _first_step(configs[0].init, sweep)
        definition.settings["track.wandb_group"] = definition.settings["track.wandb_group"] or sweep.name
    if stored is None:
        # Another pod may have been first, and its definition then stands.
        return definition if sweep.create(definition) else begin(sweep, request, procs)
    if is_new:
        sweep.forget_results()
    if definition != stored:
        sweep.replace(definition)
    return definition


def _first_step(init: InitConfig, sweep: Sweep) -> WantedStep:
    """The run that the trials start from may train on, and all must start from the same weights."""
    is_folder = init.path and (is_remote(init.path) or Path(init.path).expanduser().is_dir())
    if not (init.path and is_folder and (source := Run(init.path)).exists()):
        return init.step
    manifest = checkpoint_at(source, init.step)
    source.catalog_of(manifest).hold(manifest, sweep.name)
    return manifest.step


def with_distinct_inputs(configs: list[Config]) -> list[Config]:
    return list({repr(training_inputs(config)): config for config in configs}.values())


def _with_metric(definition: Definition, request: Request) -> Definition:
    """Give the metric its full name, and turn on the evaluation that it needs."""
    if definition.metric in OF_EVERY_RUN:
        return definition
    settings, name, has_unused_pictures = dict(definition.settings), definition.metric, False
    # The trials need the GPU to themselves, so the model is tried in a process that ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        config = dataclasses.asdict(request.config_of(definition.trials[0].overrides))
        try:
            name, has_unused_pictures = child.submit(_find_score, request.family.reference, config, name).result()
        except RuntimeError as error:
            log.warning("The metric could not be checked before training. %s", error)
    if name.startswith(DURING_TRAINING) and not settings["eval.every_steps"]:
        settings["eval.every_steps"] = _ONLY_AT_THE_END
        if has_unused_pictures and "eval.count" not in parse_overrides(request.overrides):
            settings["eval.count"] = 0
    return dataclasses.replace(definition, metric=name, settings=settings)


def _find_score(reference: str, settings: dict[str, Any], wanted: str) -> tuple[str, bool]:
    from genk8s_trainers.engine.score_names import UnknownScoreError, find_score

    family = find_family(reference)
    try:
        found = find_score(family.load_task(), family.restore(settings), wanted)
    except UnknownScoreError as error:
        # Its own class would make the parent import torch.
        raise UserError(str(error)) from None
    except Exception as error:
        # This may be the first trial's fault alone, which must not end the sweep.
        raise RuntimeError(describe_error(error)) from None
    return found.name, found.has_unused_pictures
