"""One pass before the first step, which counts FLOPs and refuses a model that would fail later in a less clear way."""

import logging
from typing import Any

import torch
from torch import nn

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.flops import FlopCounter
from genk8s_trainers.engine.gradients import Gradients
from genk8s_trainers.engine.setup import Training
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

log = logging.getLogger(__name__)


def dry_run(training: Training, gradients: Gradients, batch: Any, device: torch.device) -> int:
    """Returns the FLOPs of one micro-batch, over all phases."""
    counter = FlopCounter()
    for phase in training.updaters.phases:
        with counter, gradients.trying(phase):
            _forward_and_backward(gradients, batch, device, phase)
    return counter.flops


def check_gradients(model: nn.Module, world: World) -> None:
    """Judge the gradients that the dry runs of all ranks have left."""
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    used = world.any(*(parameter.grad is not None for parameter in trainable.values()))
    if not any(used):
        raise UserError("The loss depends on no trainable parameter. Look for a detach(), item() or no_grad() in it.")
    if not all(used) and world.rank == 0:
        unused = [name for name, is_used in zip(trainable, used, strict=True) if not is_used]
        log.warning("The first pass gave no gradient to %s. They train only in steps that use them.", some_of(unused))


def _forward_and_backward(gradients: Gradients, batch: Any, device: torch.device, phase: str | None) -> None:
    try:
        loss = gradients.forward_eagerly(batch, device, phase)["loss"]
        if loss.requires_grad:
            loss.backward()
    except RuntimeError as error:
        if "does not have a deterministic implementation" not in str(error):
            raise
        raise UserError(
            f"Exact mode needs deterministic kernels, and {str(error).split()[0]} has none. Set train.exact=false."
        ) from None
    except TypeError as error:
        if phase is None or "unexpected keyword argument 'phase'" not in str(error):
            raise
        raise UserError("The task has phases, so the model gets phase=NAME too. Add `phase` to its forward.") from None
