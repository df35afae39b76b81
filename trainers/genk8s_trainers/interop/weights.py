"""Weights that a user brings: safetensors or `torch.save` files, or a run, by path or s3:// URL."""

import base64
import dataclasses
import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from genk8s_trainers.checkpoints.load import from_step, read_group
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.config.settings import flatten
from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import RETRY_SECONDS, exists
from genk8s_trainers.interop.state_dicts import Saved
from genk8s_trainers.interop.torch_files import read_torch_file
from genk8s_trainers.interop.weight_files import weight_files
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.store import is_remote
from genk8s_trainers.store.records import check_format
from genk8s_trainers.utils.formatting import some_of

FORMAT = 1
_NOTE = "genk8s"


@dataclasses.dataclass
class Weights:
    content: Mapping[str, Any]
    """All that was stored. A `torch.save` file may nest it, and hold more than tensors."""
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """By dotted key, the settings that a run or one of our exports comes with."""
    source: str = "The weights"
    step: int | None = None
    derived: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    frozen: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """As in a manifest: the digests of the frozen tensors that are not in `content`."""
    build_seed: int | None = None
    expected: Collection[str] = ()
    """In `import_weights`, the names of the tensors of the model that is to be filled."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """What the user should be told about the tensors that were taken."""

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The state dict, however it is nested, without what wrappers such as DDP add to its names."""
        return Saved(self.content, self.source).state_dict()

    def network(self, averaged: bool) -> dict[str, Tensor]:
        """The tensors with the `expected` names, under any prefix. `averaged` takes their averages if there are any."""
        tensors, notes = Saved(self.content, self.source).network(self.expected, averaged)
        self.notes += notes
        return tensors

    def around(self, *names: str) -> "Weights":
        """Only the network that has one of these names. Its sizes can be read before there is a model to fill."""
        tensors, notes = Saved(self.content, self.source).network(names, averaged=False)
        return dataclasses.replace(self, content=tensors, notes=notes)

    def contents(self) -> str:
        """A sentence for an error about what the file lacks."""
        return f"It has {some_of(list(self.tensors), 3) or 'no named tensors'}."

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        """The shape of a tensor that tells a network's size."""
        tensor = self.tensors.get(name)
        if tensor is None or tensor.ndim != axes or not tensor.numel():
            fault = "lacks" if tensor is None else "has the wrong shape in"
            raise UserError(
                f"{self.source} {fault} the tensor {name}. {self.contents()}\nCheck that it is the right file."
            )
        return tuple(tensor.shape)

    def count(self, prefix: str) -> int:
        """How many numbered modules, such as `layers.0` and `layers.1`, follow `prefix`."""
        found = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self.tensors)
        return len({match[1] for match in found if match})

    def as_safetensors(self) -> bytes:
        """What is `derived` goes into the metadata, so that the tensors are just the ones that the original loads."""
        about = {"format_version": FORMAT, "settings": dict(self.settings)}
        if self.frozen:
            about["frozen"] = dict(self.frozen)
        if self.derived:
            about["derived"] = base64.b64encode(safetensors.torch.save(untied(self.derived))).decode()
        note = json.dumps(about)
        return safetensors.torch.save(untied(self.content), {"format": "pt", _NOTE: note})


def untied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Safetensors refuses tensors that share memory. Only those are copied."""
    found, seen = {}, set()
    for name, tensor in tensors.items():
        plain = tensor.detach().cpu().contiguous()
        memory = plain.untyped_storage().data_ptr()
        found[name] = plain.clone() if memory in seen else plain
        seen.add(memory)
    return found


def read_weights(location: str, step: WantedStep = None, keep: bool = False) -> Weights:
    """Read files of weights, or a run's checkpoint (the newest or that of `step`) with its EMA weights if it has any.

    With `keep` that checkpoint is never pruned, for a caller that stores only a reference to it.
    """
    if (is_remote(location) or Path(location).expanduser().is_dir()) and (run := Run(location, RETRY_SECONDS)).exists():
        return _of_run(run, step, keep)
    if step is not None and exists(location):
        raise UserError(f"{location} is not a run, so it has no step {step}. Leave the step out.")
    first, *others = files = weight_files(location)
    if not others:
        return _of_file(first, location)
    shards = [_of_file(path, f"{path.name} of {location}").content for path in files]
    return Weights({name: tensor for shard in shards for name, tensor in shard.items()}, source=location)


def _of_file(path: Path, location: str) -> Weights:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
    except OSError as error:
        raise UserError(f"Cannot read {location}: {error.strerror}. Check its rights.") from None
    try:
        if is_safetensors:
            return _of_safetensors(path, location)
        return Weights(read_torch_file(path, location), source=location)
    except (UserError, MemoryError):
        raise
    except Exception:
        # The readers raise almost any type of exception on a damaged file.
        raise UserError(f"{location} is not a whole safetensors or torch file. Copy or download it again.") from None


def _of_run(run: Run, step: WantedStep, keep: bool) -> Weights:
    world = World.alone(torch.device("cpu"))

    def read(manifest: Manifest) -> Weights:
        model, averages, derived = (read_group(run, manifest, world, group) for group in ("model", "ema", "derived"))
        if keep:
            run.catalog_of(manifest).hold(manifest, "reference", math.inf)
        facts = (manifest.step, derived, manifest.frozen or {}, manifest.build_seed)
        return Weights(model | averages, flatten(manifest.config), run.url, *facts)

    return from_step(run, step, world, read)


def _of_safetensors(path: Path, source: str) -> Weights:
    with safetensors.safe_open(path, "pt") as file:
        note = json.loads((file.metadata() or {}).get(_NOTE, "{}"))
    check_format(note.get("format_version", FORMAT), FORMAT, source)
    derived = safetensors.torch.load(base64.b64decode(note["derived"])) if "derived" in note else {}
    settings, frozen = dict(note.get("settings", {})), dict(note.get("frozen", {}))
    return Weights(safetensors.torch.load_file(path), settings, source, derived=derived, frozen=frozen)
