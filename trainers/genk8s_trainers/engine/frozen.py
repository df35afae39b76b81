"""The parts of a model that do not train: their mode, which of their tensors are saved, and checking the others."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from genk8s_trainers.checkpoints.shards import TYPE_NAMES
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.formatting import some_of

STORED, CHANGING = "stored", "changing"
Frozen = dict[str, str]
"""For each frozen tensor, `STORED` or `CHANGING` if it is saved.

One that `build_model` gives alike each time is not saved. A parameter then has its digest here, and any other its sums.
"""

_SUMS, _ROUNDING = "sums:", 1e-5
_MODULE_ATTRIBUTES, _DEEPEST_NESTING = vars(nn.Module()).keys(), 4
_SMALL_BYTES, _LOOSE_BYTES = 4 * 2**20, 64 * 2**20


def enter_training_mode(model: nn.Module) -> None:
    """A part whose parameters are all frozen keeps the mode that `build_model` gave it.

    So does a BatchNorm in a module that is in training mode, since `eval()` on it alone is how statistics are frozen.
    """
    modes = {module: module.training for part in _frozen_parts(model) for module in part.modules()}
    children = (child for module in model.modules() if module.training for child in module.children())
    modes |= {child: child.training for child in children if isinstance(child, _NormBase)}
    model.train()
    for module, mode in modes.items():
        module.training = mode


def saved_weights(model: nn.Module, frozen: Mapping[str, str] | None = None) -> dict[str, Tensor]:
    """The trainable parameters, the persistent buffers, and the frozen tensors that are stored."""
    weights = {
        name: tensor.detach()
        for name, tensor in model.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and (tensor.requires_grad or not isinstance(tensor, nn.Parameter))
    }
    stored = {name for name, kind in (frozen or {}).items() if kind in (STORED, CHANGING)}
    return weights | {name: tensor for name, tensor in frozen_tensors(model).items() if name in stored}


def frozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {name: parameter.detach() for name, parameter in named if not parameter.requires_grad}


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The frozen parameters, and all that a state dict leaves out: other buffers, and what plain attributes hold."""
    state = {name: tensor for name, tensor in model.state_dict().items() if isinstance(tensor, Tensor)}
    others = dict(model.named_buffers())
    for prefix, module in model.named_modules():
        for name in sorted(vars(module).keys() - _MODULE_ATTRIBUTES):
            others |= _tensors_in(vars(module)[name], f"{prefix}.{name}".lstrip("."), _DEEPEST_NESTING)
    # An attribute may only stand for a parameter, as those that weight norm and spectral norm leave do.
    memory = {tensor.data_ptr() for tensor in state.values() if tensor.layout == torch.strided}
    return frozen_parameters(model) | {
        name: tensor
        for name, tensor in others.items()
        if name not in state and tensor.layout == torch.strided and tensor.dtype in TYPE_NAMES and not tensor.is_meta
        if not (tensor.requires_grad or tensor.data_ptr() in memory)
    }


def _tensors_in(value: object, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    """A module is often kept in a list to hide it from the optimiser. An array shares its memory with the tensor."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        with contextlib.suppress(TypeError, ValueError):
            yield name, torch.from_numpy(value)
    elif depth and isinstance(value, nn.Module | dict | list | tuple):
        parts = value.state_dict() if isinstance(value, nn.Module) else value
        for key, part in parts.items() if isinstance(parts, dict) else enumerate(parts):
            yield from _tensors_in(part, f"{name}.{key}", depth - 1)


def classify(model: nn.Module, build_again: Callable[[], nn.Module], known: Mapping[str, str] | None = None) -> Frozen:
    """Decide which frozen tensors to store. `known` holds what an earlier checkpoint decided.

    A second build with another seed shows which ones were drawn at random, or came from `init.path`.
    """
    parameters, tensors = frozen_parameters(model), frozen_tensors(model)
    frozen = {name: kind for name, kind in (known or {}).items() if name in tensors}
    # Small tensors cost nothing to store, and a computed table may differ in its last bits on another machine.
    in_parts = {parameter.data_ptr() for part in _frozen_parts(model) for parameter in part.parameters()}
    loose = {name: tensor for name, tensor in parameters.items() if tensor.data_ptr() not in in_parts}
    for group, limit in ((parameters, _SMALL_BYTES), (loose, _LOOSE_BYTES)):
        if sum(tensor.nbytes for tensor in group.values()) <= limit:
            frozen = dict.fromkeys(group, STORED) | frozen
    if undecided := [name for name in tensors if name not in frozen]:
        again = frozen_tensors(build_again())
        for name in undecided:
            digest = digest_of(tensors[name])
            frozen[name] = digest if name in again and digest_of(again[name]) == digest else STORED
    # What is no parameter may be computed from the settings, so it is described as this build gave it.
    described = (name for name, kind in frozen.items() if name not in parameters and kind != STORED)
    return frozen | {name: _SUMS + ",".join(map(repr, _sums_of(tensors[name]))) for name in described}


def same_apart_from_changes(one: Frozen, other: Frozen) -> bool:
    """Whether two builds store the same tensors and agree in the other parameters, but for those that change."""
    kinds = ((one[name], other[name]) for name in one.keys() & other.keys())
    return one.keys() == other.keys() and all(
        first == second or CHANGING in (first, second) or (first.startswith(_SUMS) and second.startswith(_SUMS))
        for first, second in kinds
    )


def differing(model: nn.Module, frozen: Mapping[str, str] | None) -> list[str]:
    """The frozen parameters that are known only by a digest, and do not match it."""
    digests = {name: kind for name, kind in (frozen or {}).items() if kind not in (STORED, CHANGING)}
    parameters = frozen_parameters(model)
    return [name for name, digest in digests.items() if name in parameters and digest_of(parameters[name]) != digest]


def drifted(model: nn.Module, frozen: Mapping[str, str] | None) -> list[str]:
    """The other tensors whose sums have changed by more than another machine's rounding could change them."""
    names = []
    for name, tensor in frozen_tensors(model).items():
        if (kind := (frozen or {}).get(name, "")).startswith(_SUMS):
            size, projection = map(float, kind.removeprefix(_SUMS).split(","))
            if math.dist((size, projection), _sums_of(tensor)) > _ROUNDING * size:
                names.append(name)
    return names


def check_frozen(model: nn.Module, frozen: Mapping[str, str] | None, source: str) -> None:
    if names := differing(model, frozen):
        raise UserError(
            f"The frozen weights here are not those of {source}, in {some_of(names)}.\n"
            "A pretrained part, such as an encoder, has changed or is another one. Restore the files or the setting "
            "that it was loaded from. To train on with these weights instead, start a new run with init.path."
        )


def digest_of(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(_bytes_of(tensor).cpu().numpy().data)


def quick_sum(tensor: Tensor) -> Tensor:
    """A checksum that stays on the device. A tensor's version counter would miss a write through `.data`."""
    content = _bytes_of(tensor)
    is_aligned = len(content) % 8 == content.storage_offset() % 8 == 0
    return (content.view(torch.int64) if is_aligned else content).sum()


def _sums_of(tensor: Tensor) -> tuple[float, float]:
    """The sum of the magnitudes, and a weighted sum that also depends on the order."""
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().cpu().double()
    values = values.nan_to_num(0, 1, -1)
    return float(values.abs().sum()), float(values @ torch.arange(len(values), dtype=torch.float64).cos())


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().flatten().view(torch.uint8)


def _frozen_parts(model: nn.Module) -> list[nn.Module]:
    trains = [parameter.requires_grad for parameter in model.parameters()]
    if trains and not any(trains):
        return [model]
    return [part for child in model.children() for part in _frozen_parts(child)] if not all(trains) else []
