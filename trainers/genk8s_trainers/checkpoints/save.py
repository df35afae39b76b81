"""Writing a checkpoint's files, and the manifest that commits them."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from genk8s_trainers import __version__
from genk8s_trainers.checkpoints.shards import Groups, StagingBuffer, plan_shards, weights_sha256
from genk8s_trainers.config import Config
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import CHECKPOINTS, SNAPSHOTS, DataOrigin, Manifest, ShardFile, checkpoint_folder

_PARALLEL_JOBS = 3


@dataclasses.dataclass
class Written:
    """What one rank has stored."""

    files: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    digests: dict[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Position:
    """The fields of a manifest that change from one save to the next."""

    step: int = 0
    samples: int = 0
    frozen: dict[str, str] | None = None
    trouble_from: int | None = None
    is_first: bool = False
    keep: bool = False
    """Whether it is kept for good, even if its step is no milestone."""


@dataclasses.dataclass(frozen=True)
class Writer:
    run: Run
    attempt: int
    config: Config
    total_steps: int | None
    data_fingerprint: str | None
    origin: DataOrigin
    build_seed: int
    kind: str = CHECKPOINTS

    def is_milestone(self, step: int) -> bool:
        every, steps = self.config.checkpoint.keep_every, self.config.checkpoint.keep_steps
        return step == 0 or step in steps or bool(every and step % every == 0)

    def upload(self, step: int, buffers: list[StagingBuffer], check: Callable[[], None]) -> Written:
        """`check` is called before each file, and raises if the save is no longer wanted."""

        def store(buffer: StagingBuffer) -> ShardFile:
            check()
            folder = checkpoint_folder(step, self.attempt, self.kind)
            self.run.store.write(folder + buffer.shard.name, buffer.content)
            return buffer.describe()

        for buffer in buffers:
            buffer.wait_until_filled()
        with ThreadPoolExecutor(_PARALLEL_JOBS) as pool:
            files, digests = pool.map(store, buffers), pool.map(StagingBuffer.weight_digests, buffers)
            return Written(list(map(dataclasses.asdict, files)), {k: v for part in digests for k, v in part.items()})

    def commit(self, position: Position, parts: Iterable[Written]) -> Manifest:
        files: list[ShardFile] = []
        digests: dict[str, str] = {}
        for part in parts:
            files += [ShardFile(**file) for file in part.files]
            digests |= part.digests
        keep = position.keep or self.kind == SNAPSHOTS or self.is_milestone(position.step)
        manifest = Manifest(
            **vars(dataclasses.replace(position, keep=keep)),
            attempt=self.attempt,
            total_steps=self.total_steps,
            time=time.time(),
            config=dataclasses.asdict(self.config),
            data_fingerprint=self.data_fingerprint,
            code_version=__version__,
            weights_sha256=weights_sha256(digests),
            files=sorted(files, key=lambda file: file.name),
            kind=self.kind,
            origin=self.origin,
            build_seed=self.build_seed,
        )
        self.run.catalog_of(manifest).commit(manifest)
        return manifest

    def write_alone(
        self, position: Position, groups: Groups, prefix: str = "", check: Callable[[], None] = lambda: None
    ) -> Manifest:
        """A whole checkpoint from one process, a file at a time so that it needs little memory.

        `check` is called after each copy of tensors, and raises if they may have changed.
        """
        parts = []
        for shard in plan_shards(groups, 1, prefix):
            # Pinning memory waits for the whole GPU, on which a collective may be stuck.
            buffer = StagingBuffer(shard, may_pin=False)
            buffer.fill()
            parts.append(self.upload(position.step, [buffer], check))
        return self.commit(position, parts)
