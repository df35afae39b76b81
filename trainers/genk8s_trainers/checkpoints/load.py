"""Reading checkpoints back. Each file is read by one rank and shared with the others."""

import contextlib
import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor

from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.config.best import WantedStep
from genk8s_trainers.distributed.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.runs.resuming import no_whole_checkpoint
from genk8s_trainers.store import DamagedError, MissingKeyError
from genk8s_trainers.utils.formatting import some_of

log = logging.getLogger(__name__)
T = TypeVar("T")

Shapes = dict[str, tuple[int, ...]]
_LONGEST_HEADER = 2**27


def from_newest(run: Run, world: World, read: Callable[[Manifest], T], is_trainer: bool = False) -> T | None:
    """What `read` makes of the newest checkpoint that is whole. None only if the run has none.

    The run's trainer leaves notes of damage. Any other reader holds the checkpoint, as the trainer may be pruning.
    """
    is_first, catalog = world.rank == 0, run.checkpoints
    pending = [entry for entry in catalog.entries() if entry.info or entry.damage] if is_first else []

    def next_candidate() -> dict[str, Any] | None:
        if not pending:
            return None
        entry = pending.pop(0)
        try:
            return {"step": entry.step, "manifest": catalog.manifest(entry).to_json(), "damage": entry.damage}
        except DamagedError as error:
            return {"step": entry.step, "manifest": None, "damage": str(error)}

    first_damage = None
    while candidate := world.from_rank_0(next_candidate):
        damage = candidate["damage"]
        # One that was noted as damaged is tried too, as it may have been put back since.
        if manifest := candidate["manifest"] and Manifest.from_json(candidate["manifest"], run.url):
            try:
                with contextlib.nullcontext() if is_trainer else catalog.holding(manifest):
                    result = read(manifest)
            except DamagedError as error:
                if not is_trainer and not catalog.has(manifest):
                    # It was pruned before the hold was written, or this reader may not write one.
                    return from_newest(run, world, read)
                damage = str(error)
                if is_first and is_trainer:
                    catalog.note_damage(manifest, damage)
            else:
                if damage and is_first and is_trainer:
                    catalog.note_damage(manifest, None)
                return result
        first_damage = first_damage or damage
        if is_first:
            log.warning("The checkpoint of step %d is damaged and is passed over: %s", candidate["step"], damage)
    if first_damage:
        raise no_whole_checkpoint(first_damage)
    return None


def from_step(run: Run, step: WantedStep, world: World, read: Callable[[Manifest], T]) -> T:
    """What `read` makes of the checkpoint or snapshot of `step`, or with None of the newest whole checkpoint."""
    if step is not None:
        manifest = checkpoint_at(run, step)
        with run.catalog_of(manifest).holding(manifest):
            return read(manifest)
    if (result := from_newest(run, world, read)) is None:
        raise UserError(f"{run.url} has no checkpoint yet. Wait for its first save; `genk8s inspect` shows its state.")
    return result


def read_tensors(
    run: Run, manifest: Manifest, world: World, groups: Collection[str]
) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each tensor with its group and name.

    Each rank reads one file at a time and broadcasts it. So the store serves each byte once, and few files are in
    memory.
    """
    files = [file for file in manifest.files if file.group in groups]
    for first in range(0, len(files), world.size):
        wave = files[first : first + world.size]
        content, damage = b"", None
        if world.rank < len(wave):
            try:
                content = run.checkpoints.read_shard(manifest, wave[world.rank])
            except DamagedError as error:
                damage = str(error)
        if found := next(filter(None, world.gather(damage)), None):
            raise DamagedError(found)
        for reader, file in enumerate(wave):
            shared = world.broadcast(content if reader == world.rank else b"", reader)
            for name, tensor in safetensors.torch.load(shared).items():
                yield file.group, name, tensor


def read_group(run: Run, manifest: Manifest, world: World, group: str) -> dict[str, Tensor]:
    return dict(sorted((name, tensor) for _, name, tensor in read_tensors(run, manifest, world, [group])))


def load_into(
    targets: Groups,
    run: Run,
    manifest: Manifest,
    world: World,
    part_of: Callable[[str, str, Tensor], Tensor] | None = None,
) -> set[str]:
    """Overwrite the targets that the checkpoint has, and return their groups. Raises if they do not fit.

    `part_of` gives what a target takes of a group's named tensor, if not all.
    """
    shapes: dict[str, Shapes] = {}
    for group, name, tensor in read_tensors(run, manifest, world, [g for g in targets if targets[g] or g != "ema"]):
        tensor = part_of(group, name, tensor) if part_of else tensor
        shapes.setdefault(group, {})[name] = tuple(tensor.shape)
        target = targets[group].get(name)
        if target is not None and target.shape == tensor.shape:
            target.copy_(tensor)
    _check_groups(shapes, targets, manifest)
    return set(shapes)


def check_fit(targets: Groups, run: Run, manifest: Manifest) -> None:
    """Make the checks of `load_into` from the headers of the files alone."""
    shapes: dict[str, Shapes] = {}
    for file in (file for file in manifest.files if file.group in targets):
        key = manifest.folder + file.name
        try:
            length = int.from_bytes(run.store.read_range(key, 0, 8), "little")
            header = json.loads(run.store.read_range(key, 8, min(length, _LONGEST_HEADER)))
            shapes.setdefault(file.group, {}).update({name: tuple(header[name]["shape"]) for name in header})
        except (MissingKeyError, ValueError, KeyError, TypeError):
            raise DamagedError(f"{run.url}/{key} is missing or damaged.") from None
    _check_groups(shapes, targets, manifest)


def _check_groups(shapes: dict[str, Shapes], targets: Groups, manifest: Manifest) -> None:
    source = f"checkpoint of step {manifest.step}"
    if "model" in targets:
        check_shapes(shapes.get("model", {}), targets["model"], f"The {source}")
    # Imported weights begin at step 0 with a new optimiser.
    if "optimizer" in targets and (manifest.step or "optimizer" in shapes):
        check_shapes(shapes.get("optimizer", {}), targets["optimizer"], f"The optimiser's state in the {source}")
    if "ema" in shapes and "engine" in targets:
        check_shapes(shapes["ema"], targets["ema"], f"The average in the {source}")


def check_shapes(found: Shapes, wanted: Mapping[str, Tensor], source: str) -> None:
    """Raise a `UserError` that names the tensors by which `found` differs from a model's."""
    shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
    faults = {
        "missing": [name for name in shapes if name not in found],
        "extra": [name for name in found if name not in shapes],
        "of another shape": [f"{n} ({found[n]}, not {s})" for n, s in shapes.items() if found.get(n, s) != s],
    }
    if listed := [f"{len(names)} {fault}: {some_of(names)}" for fault, names in faults.items() if names]:
        raise UserError(
            f"{source} does not fit the model. Tensors {'; '.join(listed)}.\n"
            "Use the settings and the code that it was trained with. To freeze or train other parts, use init.path."
        )
