"""The manifest of a checkpoint: the small file that is written last and commits it."""

import dataclasses
import json
import re
from typing import Any

import xxhash

from genk8s_trainers.config.values import as_json
from genk8s_trainers.store import DamagedError
from genk8s_trainers.store.records import check_format, from_fields

FORMAT_VERSION = 2
CHECKPOINTS, SNAPSHOTS = "checkpoints", "snapshots"
"""A snapshot has only what sampling needs. It lies apart, where nothing that resumes a run looks."""
_SHARD_NAME = re.compile(r"[\w-]+\.safetensors")


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def checkpoint_folder(step: int, attempt: int, kind: str = CHECKPOINTS) -> str:
    return f"{kind}/{step:010d}-{attempt:06d}/"


@dataclasses.dataclass(frozen=True)
class ShardFile:
    name: str
    group: str
    """`model`, `optimizer`, `ema`, `derived` or `engine`."""
    bytes: int
    xxh3_128: str


@dataclasses.dataclass(frozen=True)
class DataOrigin:
    """The place in the data at the step where the batch size or the data last changed, and the kind of order."""

    batch: int
    set_size: int | None = None
    step: int = 0
    epoch: int = 0
    offset: int = 0
    """Samples of that epoch that had been trained on."""
    schedule_batch: int | None = None
    """In a run of `train.epochs`, the batch size in whose steps the learning rate's schedule is counted."""
    block: int = 0
    """The samples in a block of `engine.block_order`. With 0, an epoch is one permutation of all the samples."""
    lanes: int = 1
    window: int = 1


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    attempt: int
    total_steps: int | None
    samples: int
    time: float
    keep: bool
    """A milestone, which pruning leaves alone."""
    config: dict[str, Any]
    data_fingerprint: str | None
    code_version: str
    weights_sha256: str
    files: list[ShardFile]
    kind: str = CHECKPOINTS
    origin: DataOrigin = dataclasses.field(kw_only=True)
    build_seed: int = dataclasses.field(kw_only=True)
    """The seed with which the model was first built. It outlasts a change of `train.seed`."""
    frozen: dict[str, str] | None = None
    """An `engine.frozen.Frozen`. Version 1 has none."""
    trouble_from: int | None = None
    """The step whose weights gave the first of the latest series of bad updates, or of changed settings."""
    is_first: bool = False
    """Whether it is the first that the run saved."""

    @property
    def folder(self) -> str:
        return checkpoint_folder(self.step, self.attempt, self.kind)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def to_json(self) -> dict[str, Any]:
        body = {"format_version": FORMAT_VERSION, **as_json(dataclasses.asdict(self))}
        return body | {"checksum": _checksum_of(body)}

    @classmethod
    def from_json(cls, stored: dict[str, Any], where: str) -> "Manifest":
        body = {name: value for name, value in stored.items() if name != "checksum"}
        if stored.get("checksum") != _checksum_of(body):
            raise DamagedError(f"{where} does not match its checksum.")
        check_format(body.get("format_version"), FORMAT_VERSION, where)
        files = [from_fields(ShardFile, file) for file in body["files"]]
        if not all(_SHARD_NAME.fullmatch(file.name) for file in files):
            raise DamagedError(f"{where} names a file outside its folder.")
        # Version 1 had neither field, and went by its settings.
        train = body["config"]["train"]
        origin = from_fields(DataOrigin, body.get("origin") or {"batch": train["global_batch"]})
        return from_fields(cls, {"build_seed": train["seed"]} | body | {"files": files, "origin": origin})


def _checksum_of(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
