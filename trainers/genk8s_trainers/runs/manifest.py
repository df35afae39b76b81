"""The manifest of a checkpoint: the small file that is written last and commits it."""

import dataclasses
import json
import re
from typing import Any

import xxhash

from genk8s_trainers.runs.records import check_format, from_fields
from genk8s_trainers.store import DamagedError

FORMAT_VERSION = 1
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

    @property
    def folder(self) -> str:
        return checkpoint_folder(self.step, self.attempt, self.kind)

    @property
    def bytes(self) -> int:
        return sum(file.bytes for file in self.files)

    def to_json(self) -> dict[str, Any]:
        body = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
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
        return from_fields(cls, body | {"files": files})


def _checksum_of(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
