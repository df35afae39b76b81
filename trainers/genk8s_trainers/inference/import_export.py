"""Runs from an original project's files, and weights in that project's form."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from genk8s_trainers.config.merge import merge, parse_overrides
from genk8s_trainers.config.settings import flatten, settings_of
from genk8s_trainers.engine.building import build_model, classify_frozen
from genk8s_trainers.engine.frozen import check_frozen, saved_weights
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.engine.warm_start import copy_weights, imported_tensors
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import MAIN_PRESET, Family
from genk8s_trainers.inference.continuing import take_progress
from genk8s_trainers.inference.load import Trained, create_run
from genk8s_trainers.interop.upstream import Original
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.runs import Run


def import_run(
    run: Run,
    family: Family,
    original: Original,
    preset: str | None,
    overrides: Sequence[str],
    weights_only: bool = False,
) -> int:
    """Begin a run with the original's settings and, if given, its checkpoint, and return the step that it is at.

    After an error nothing has been written.
    """
    taken = UserError(f"There is already a run at {run.url}. Choose another --out, or remove it.")
    if run.exists() and not run.lacks_its_seed():
        raise taken
    task_type, weights = family.load_task(), original.weights
    translated = task_type.import_settings(original)
    original.check_all_read()
    base = dataclasses.asdict(family.resolve(preset or MAIN_PRESET))
    layers = flatten(weights.settings, family.schema) if weights else {}, translated, parse_overrides(overrides)
    config = merge(family.schema, base, *layers)
    original.check_required({key for layer in layers for key in layer})
    if weights is None:
        run.check_is_vacant()
        if not run.create(family.name, dataclasses.asdict(config)):
            raise taken
        return 0

    seed_all(config.train.seed, "derive")
    task = task_type(config, task_type.derive_imported(config, weights))
    model = build_model(task, torch.device("cpu"), config.train.seed)
    copy_weights(imported_tensors(weights, task, model), model, weights, task)
    progress = None if weights_only else take_progress(weights, task, model)
    original.notes += weights.notes
    if progress and progress.step >= (config.train.steps or math.inf):
        original.notes.append(f"train.steps is {config.train.steps:,}. To train on, raise it past {progress.step:,}.")
    check_frozen(model, weights.frozen, weights.source)
    frozen = classify_frozen(task, model, config.train.seed)
    create_run(run, family.name, config, saved_weights(model, frozen), task.derived, frozen, progress)
    return progress.step if progress else 0


def exported(trained: Trained) -> bytes:
    """A safetensors file. Its metadata have the settings that give the weights their meaning, for `import`."""
    config = trained.task.config
    values = flatten(dataclasses.asdict(config), type(config))
    fixed = {key: values[key] for key, leaf in settings_of(type(config)).items() if leaf.rules.fixed}
    frozen = classify_frozen(trained.task, trained.model, trained.manifest.build_seed, trained.manifest.frozen)
    weights = trained.task.export(Weights(saved_weights(trained.model, frozen), fixed))
    return dataclasses.replace(weights, frozen=frozen).as_safetensors()
