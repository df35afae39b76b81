"""Reading checkpoints back. Each file is read by one rank and shared with the others."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeVar

import safetensors.torch
from torch import Tensor

from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.engine.world import World
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import Manifest
from genk8s_trainers.store import DamagedError

log = logging.getLogger(__name__)
T = TypeVar("T")

_NAMES_SHOWN = 5


def from_newest(run: Run, world: World, read: Callable[[Manifest], T], leave_notes: bool = False) -> T | None:
    """What `read` makes of the newest checkpoint that is whole. None only if the run has never had one."""
    is_first = world.rank == 0
    candidates = world.from_first(lambda: _candidates(run))
    first_damage = None
    for candidate in candidates:
        manifest = Manifest.from_json(candidate["manifest"], run.url) if candidate["manifest"] else None
        damage = candidate["damage"]
        if manifest:
            # One that was noted as damaged is tried too, as it may have been put back since.
            try:
                result = read(manifest)
            except DamagedError as error:
                damage = str(error)
                if is_first and leave_notes:
                    run.checkpoints.note_damage(manifest, damage)
            else:
                if damage and is_first and leave_notes:
                    run.checkpoints.note_damage(manifest, None)
                return result
        first_damage = first_damage or damage
        if is_first:
            log.warning("The checkpoint of step %d is damaged and is passed over: %s", candidate["step"], damage)
    if first_damage:
        raise UserError(
            f"No checkpoint of this run is whole: {first_damage}\nPut the file back, or start anew with another --out."
        )
    return None


def _candidates(run: Run) -> list[dict[str, Any]]:
    return [
        {"step": entry.step, "manifest": entry.manifest.to_json() if entry.manifest else None, "damage": entry.damage}
        for entry in run.checkpoints.entries()
        if entry.manifest or entry.damage
    ]


def read_tensors(
    run: Run, manifest: Manifest, world: World, groups: Collection[str]
) -> Iterator[tuple[str, str, Tensor]]:
    """Group, name and tensor, in waves of one file a rank, so that few files are in memory at once."""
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


def load_into(targets: Groups, run: Run, manifest: Manifest, world: World) -> set[str]:
    """Overwrite the targets that the checkpoint has, and return their groups. The model must match it exactly."""
    shapes, loaded = {}, set()
    for group, name, tensor in read_tensors(run, manifest, world, [group for group in targets if targets[group]]):
        if group == "model":
            shapes[name] = tuple(tensor.shape)
        target = targets[group].get(name)
        if target is not None and target.shape == tensor.shape:
            target.copy_(tensor)
            loaded.add(group)
    if "model" in targets:
        check_shapes(shapes, targets["model"], f"The checkpoint of step {manifest.step}")
    return loaded


def check_shapes(found: Mapping[str, tuple[int, ...]], wanted: Mapping[str, Tensor], source: str) -> None:
    """Raise a `UserError` that names the tensors by which `found` differs from a model's."""
    shapes = {name: tuple(tensor.shape) for name, tensor in wanted.items()}
    faults = {
        "missing": [name for name in shapes if name not in found],
        "extra": [name for name in found if name not in shapes],
        "of another shape": [f"{n} ({found[n]}, not {s})" for n, s in shapes.items() if found.get(n, s) != s],
    }
    listed = [
        f"{len(names)} {fault}: {', '.join(names[:_NAMES_SHOWN])}{', ...' * (len(names) > _NAMES_SHOWN)}"
        for fault, names in faults.items()
        if names
    ]
    if listed:
        raise UserError(
            f"{source} does not fit the model. Tensors {'; '.join(listed)}.\nUse the settings that it was trained with."
        )
