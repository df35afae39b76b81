"""Exporting a run as a folder that `from_pretrained` loads."""

import dataclasses
import mmap
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from genk8s_trainers.engine.building import build_with_another_seed
from genk8s_trainers.engine.frozen import CHANGING, STORED, digest_of, frozen_tensors, saved_weights
from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.export_ledger import ExportLedger
from genk8s_trainers.inference.load import Trained
from genk8s_trainers.interop.hugging_face import find_accessories, find_parts, remove_secrets, save_part
from genk8s_trainers.interop.weights import untied

OTHER_TENSORS = "other_tensors.safetensors"


@dataclasses.dataclass
class FolderExport:
    parts: dict[str, str] = dataclasses.field(default_factory=dict)
    """The subfolder of each model, tokenizer, processor and scheduler, by its name. The top is `.`."""
    other_tensors: list[str] = dataclasses.field(default_factory=list)
    """What was trained or drawn at random outside those, and is in `OTHER_TENSORS`."""
    removed_secrets: list[str] = dataclasses.field(default_factory=list)
    files: list[str] = dataclasses.field(default_factory=list)


def export_folder(trained: Trained, ledger: ExportLedger) -> FolderExport:
    """`trained` must have its `built` tensors. All is saved aside first, so a refusal leaves the folder as it was."""
    learned = _learned(trained)
    memory = {tensor.data_ptr() for tensor in learned.values()}
    parts = {
        name: part
        for name, part in find_parts(trained.model).items()
        if any(tensor.data_ptr() in memory for tensor in (*part.parameters(), *part.buffers()))
    }
    if not parts:
        raise UserError(
            "This run trained no transformers model, diffusers model or peft adapter, so `from_pretrained` has nothing "
            "to load.\nExport its weights with --out FILE.safetensors, or use genk8s.load in Python."
        )
    result, files, written = FolderExport(), dict[str, Path](), set[int]()
    with tempfile.TemporaryDirectory(prefix="genk8s-export-") as scratch:

        def place(name: str, staged: Path) -> None:
            own = {path.relative_to(staged).as_posix(): path for path in sorted(staged.rglob("*")) if path.is_file()}
            is_at_top = len(parts) == 1 and not files.keys() & own.keys()
            folder = "." if is_at_top else _folder_name(name, result.parts.values())
            result.parts[name or "model"] = folder
            files.update({key if is_at_top else f"{folder}/{key}": path for key, path in own.items()})

        for name, part in parts.items():
            staged = Path(tempfile.mkdtemp(dir=scratch))
            written |= {tensor.data_ptr() for tensor in save_part(part, staged)}
            place(name, staged)
        for name, accessory in find_accessories([trained.task, *trained.model.modules()]).items():
            accessory.save_pretrained(folder := tempfile.mkdtemp(dir=scratch))
            place(name, Path(folder))
        others = {name: tensor for name, tensor in learned.items() if tensor.data_ptr() not in written}
        if others := others | _drawn_at_random(trained, written | memory):
            files[OTHER_TENSORS], result.other_tensors = Path(scratch, OTHER_TENSORS), list(others)
            safetensors.torch.save_file(untied(others), files[OTHER_TENSORS], {"format": "pt"})
        result.removed_secrets = remove_secrets(Path(scratch))
        result.files = sorted(files)
        ledger.replace({key: _content_of(path) for key, path in files.items()})
    return result


def _learned(trained: Trained) -> Mapping[str, Tensor]:
    """The trainable parameters, and whatever else is no longer as it was built, such as BatchNorm's statistics."""
    assert trained.built is not None
    built, frozen = trained.built, trained.manifest.frozen or {}
    return {
        name: tensor
        for name, tensor in saved_weights(trained.model, frozen).items()
        if name not in built or frozen.get(name) == CHANGING or not _is_same(tensor, built[name])
    }


def _drawn_at_random(trained: Trained, exported: Collection[int]) -> dict[str, Tensor]:
    """The frozen tensors that loading the base model would not give again, such as a new head under an adapter."""
    frozen = trained.manifest.frozen or {}
    weights = saved_weights(trained.model, frozen).items()
    left = {
        name: tensor for name, tensor in weights if frozen.get(name) == STORED and tensor.data_ptr() not in exported
    }
    again = frozen_tensors(build_with_another_seed(trained.task, trained.manifest.build_seed)) if left else {}
    return {
        name: tensor
        for name, tensor in left.items()
        if name not in again or digest_of(tensor) != digest_of(again[name])
    }


def _is_same(first: Tensor, second: Tensor) -> bool:
    # Another machine may build a table with other last bits.
    if first.dtype in (torch.float32, torch.float64):
        return torch.allclose(first, second, rtol=1e-6, atol=1e-7, equal_nan=True)
    return first.equal(second)


def _folder_name(name: str, taken: Collection[str]) -> str:
    # `torch.compile` wraps a module under this name.
    folder = ".".join(each for each in name.split(".") if each != "_orig_mod") or "model"
    while folder in taken:
        folder += "_"
    return folder


def _content_of(path: Path) -> bytes | memoryview:
    """The file is mapped, so that a large model is not in memory twice."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)) if path.stat().st_size else b""
