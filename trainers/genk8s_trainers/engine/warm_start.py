"""First weights that come from elsewhere: fine-tuning, and warm starts."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from genk8s_trainers.checkpoints.load import check_shapes
from genk8s_trainers.config import Config
from genk8s_trainers.engine.frozen import differing, digest_of, frozen_tensors, saved_weights
from genk8s_trainers.engine.task import Task
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import advice_on
from genk8s_trainers.interop.state_dicts import unwrapped
from genk8s_trainers.interop.weights import Weights, read_weights
from genk8s_trainers.runs.settings import changed_fixed_keys, listed
from genk8s_trainers.utils.formatting import some_of

log = logging.getLogger(__name__)


def read_init(config: Config) -> Weights | None:
    """The weights of `init.path`, if the config has one."""
    if "init.path" not in config.starting_inputs():
        return None
    if config.init.path is None:
        raise UserError(f"This preset needs init.path. {advice_on(config, 'init.path') or 'Add init.path=PATH.'}")
    return read_weights(config.init.path, config.init.step)


def start_from(weights: Weights, task: Task[Any], model: nn.Module) -> None:
    """Overwrite a new model's tensors, and say where the new run differs from the one that trained them."""
    config, is_run = task.config, weights.step is not None
    copy_weights(weights.content if is_run else imported_tensors(weights, task, model), model, weights, task)
    log.info("Beginning from %s%s.", weights.source, f" at step {weights.step}" if is_run else "")
    for note in weights.notes:
        log.info("%s", note)
    # Fine-tuning starts a new optimiser, so a different kind is not worth a warning.
    if changed := changed_fixed_keys({**weights.settings, "optim.name": config.optim.name}, config):
        log.warning("Those weights were trained with other settings: %s.", listed(changed))
    if names := differing(model, weights.frozen):
        log.warning("Those weights were trained with other values in the frozen %s.", some_of(names))
    if others := [name for name, ours in task.derived.items() if not ours.equal(weights.derived.get(name, ours))]:
        log.warning(
            "Those weights came with another %s, and this run uses that of its own data. "
            "Classes, columns or codes may now mean something else to them.",
            " and ".join(map(repr, others)),
        )


def imported_tensors(weights: Weights, task: Task[Any], model: nn.Module) -> Mapping[str, Tensor]:
    """Another trainer's tensors under the model's names. What was chosen is added to `weights.notes`."""
    return task.import_weights(dataclasses.replace(weights, expected=list(model.state_dict())))


def copy_weights(
    tensors: Mapping[str, Tensor], model: nn.Module, origin: Weights, task: Task[Any] | None = None
) -> None:
    """Copy all the tensors into the model, or raise if they do not fit exactly or are not finite.

    The model may freeze other parts than the one that they were trained in.
    """
    tensors = _as_in(model, tensors)
    # A large tensor that was frozen in the source and trains here is not among `tensors`. It may stay as it was built,
    # if the source's digest of it matches.
    wanted = {
        name: tensor
        for name, tensor in saved_weights(model).items()
        if name in tensors or name not in origin.frozen or origin.frozen[name] != digest_of(tensor)
    }
    wanted |= {name: tensor for name, tensor in frozen_tensors(model).items() if name in tensors}
    ours, theirs = ({n: t.shape for n, t in each.items() if task and task.only_trains(n)} for each in (wanted, tensors))
    # A part is taken whole or not at all, since half of a trained network is of no use.
    if anew := {name.partition(".")[0] for name, _ in ours.items() ^ theirs.items()}:
        left = {name for name in ours | theirs if name.partition(".")[0] in anew}
        if dropped := sorted(anew & {name.partition(".")[0] for name in theirs}):
            origin.notes.append(
                f"Left out the {' and the '.join(dropped)} of {origin.source}, which does not fit these settings."
            )
        wanted, tensors = ({n: t for n, t in each.items() if n not in left} for each in (wanted, tensors))
    check_shapes({name: tuple(tensor.shape) for name, tensor in tensors.items()}, wanted, origin.source)
    # Only the first name of tied weights has an average, so that one is copied last.
    for name, tensor in reversed(wanted.items()):
        if not tensor.copy_(tensors[name]).isfinite().all():
            raise UserError(f"{name} of {origin.source} is not finite. Take a checkpoint from before it diverged.")


def _as_in(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Put back the wrappers that the model itself has, and the tied names that safetensors files leave out."""
    state = model.state_dict(keep_vars=True)
    ours = unwrapped({name: name for name in state})
    renamed = {name if name in state else ours.get(name, name): tensor for name, tensor in tensors.items()}
    given = {id(state[name]): tensor for name, tensor in renamed.items() if name in state}
    tied = {name: given[id(tensor)] for name, tensor in state.items() if id(tensor) in given}
    return tied | renamed
