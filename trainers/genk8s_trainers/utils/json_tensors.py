"""Keep a dataclass as JSON in a tensor of bytes, so that it travels with the weights in checkpoints and exports."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from genk8s_trainers.errors import UserError


def to_json_tensor(record: Any, version: int, version_key: str = "format") -> Tensor:
    content = json.dumps({version_key: version, **dataclasses.asdict(record)}).encode()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def from_json_tensor(tensor: Tensor, newest_version: int, version_key: str = "format") -> dict[str, Any]:
    """The dataclass's fields, without the version."""
    fields: dict[str, Any] = json.loads(tensor.cpu().numpy().tobytes())
    if fields.pop(version_key) > newest_version:
        raise UserError("These weights are from a newer genk8s. Upgrade genk8s.")
    return fields
