"""The state of any `torch.optim.Optimizer` as named tensors, without pickle.

Each tensor of the state is stored under its path. All the rest, with the nesting, is JSON in one more tensor.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from genk8s_trainers.errors import UserError

RECORD = "state.json"
_RECORD_BLOCK = 2**16
"""The record is padded to a multiple of this, so that the saver can reuse its buffers when a number gains a digit."""


def flatten_state(state: Any, prefix: str) -> dict[str, Tensor]:
    """The tensors are the optimiser's own, not copies."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value.detach()
            return {"tensor": path}
        if isinstance(value, Mapping):
            return {"dict": [[encode(key, path), encode(item, f"{path}.{key}")] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [encode(item, f"{path}.{number}") for number, item in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        if value is None or isinstance(value, int | float | str | np.number):
            return value.item() if isinstance(value, np.number) else value
        raise UserError(
            f"The optimiser keeps a {type(value).__name__} in its state, at {path}, which no checkpoint can hold.\n"
            "Keep only tensors, numbers and text there, in lists, tuples and dictionaries."
        )

    record = json.dumps(encode(state, prefix)).encode()
    record += b" " * (-len(record) % _RECORD_BLOCK)
    return tensors | {f"{prefix}/{RECORD}": torch.frombuffer(bytearray(record), dtype=torch.uint8)}


def unflatten_state(tensors: Mapping[str, Tensor], prefix: str) -> Any:
    """What `flatten_state` was given, or None if the tensors hold nothing under this prefix."""

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": path}:
                return tensors[path]
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"list": items}:
                return [decode(item) for item in items]
            case {"tuple": items}:
                return tuple(decode(item) for item in items)
        return value

    record = tensors.get(f"{prefix}/{RECORD}")
    return None if record is None else decode(json.loads(record.cpu().numpy().tobytes()))
