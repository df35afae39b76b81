"""Reading a `torch.save` file with torch's restricted unpickler, which runs none of the file's code."""

import argparse
import collections
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from genk8s_trainers.errors import UserError

_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
# The unpickler's allow-list. Scripts save their parsed flags with the weights, and schedulers leave NumPy scalars.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    *((_NUMPY_SCALAR, f"numpy.{core}.multiarray.scalar") for core in ("core", "_core")),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float64", "float32", "int64", "int32", "uint32", "uint8", "bool")),
]
_BOOKKEEPING = re.compile(
    r"(lightning|lightning_fabric|pytorch_lightning|deepspeed|omegaconf|pathlib|datetime|typing)\..+"
    r"|builtins\.(dict|list|int)|collections\.defaultdict|numpy\.(ndarray|_?core\.multiarray\._reconstruct)"
)
"""What trainers save beside the weights, such as hyperparameters and the states of generators. It is not needed."""


class _Ignored:
    """Stands in for such an object, so that its class is neither imported nor called."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def read_torch_file(path: Path, source: str) -> Mapping[str, Any]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.serialization.safe_globals([*_PLAIN_DATA, *_stand_ins(path)]), path.open("rb") as file:
                content = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if not (named := re.search(r"GLOBAL ([\w.]{1,100})", str(error))):
            raise
        raise UserError(
            f"{source} holds a Python object ({named[1]}), and loading that could run code. "
            "Save only its state dict, where you trust the file."
        ) from None
    if not isinstance(content, Mapping):
        raise UserError(f"{source} holds a {type(content).__name__}, not named tensors. Give the model's state dict.")
    return content


def _stand_ins(path: Path) -> list[tuple[Any, str]]:
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
    # The unpickler fills only true dictionaries with items.
    kinds = {"AttributeDict": collections.OrderedDict, "defaultdict": lambda *_: {}}
    return [(kinds.get(name.rpartition(".")[2], _Ignored), name) for name in names if _BOOKKEEPING.fullmatch(name)]
