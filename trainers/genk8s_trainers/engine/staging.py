"""A checkpoint that several ranks write together: each one's files in memory, their upload, and the commit."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from genk8s_trainers.checkpoints.save import Position, Writer, Written
from genk8s_trainers.checkpoints.shards import Groups, StagingBuffer, plan_shards
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.save_stats import failure_of
from genk8s_trainers.runs.attempts import SupersededError

RESCUE_PREFIX = "rescue-"
"""A rescue's files get other names, because a save of the same step may have been under way."""


class Staging:
    """A buffer for each of this rank's files. Those of an `earlier` save are used again where they fit.

    In a rescue, `world` is a node's processes with a group on the CPU.
    """

    def __init__(
        self,
        layout: Layout,
        groups: Groups,
        world: World,
        earlier: Sequence[StagingBuffer] = (),
        is_rescue: bool = False,
    ) -> None:
        self._layout, self._groups, self._rank, self._node = layout, groups, world.rank, world if is_rescue else None
        self._plan = plan_shards(layout.outline(groups, self._node), world.size, RESCUE_PREFIX * is_rescue)
        self.buffers: list[StagingBuffer] = []
        reusable = {buffer.layout: buffer for buffer in earlier}
        for shard in (shard for shard in self._plan if shard.rank == world.rank):
            self.buffers.append(reusable.get(shard.layout) or StagingBuffer(shard, may_pin=not is_rescue))
            self.buffers[-1].shard = shard

    def fill(self) -> list[StagingBuffer]:
        self._layout.fill(self.buffers, self._plan, self._groups, self._rank, self._node)
        return self.buffers


def write_together(
    open_writer: Callable[[], Writer],
    files: list[StagingBuffer],
    position: Position,
    world: World,
    check: Callable[[], None],
) -> dict[str, Any]:
    """The checkpoint's `bytes`, or the first `error`. A rank that fails still tells the others, which wait for it."""
    own: dict[str, Any]
    try:
        writer = open_writer()
        own = dataclasses.asdict(writer.upload(position.step, files, check))
    except Exception as error:
        own = failure_of(error)
    parts = world.gather(own)
    failed = next((part for part in parts if "error" in part), None)
    result = failed or world.from_rank_0(lambda: _commit(writer, position, parts))
    if result.get("is_superseded"):
        raise SupersededError(result["error"])
    return result


def _commit(writer: Writer, position: Position, parts: list[dict[str, Any]]) -> dict[str, Any]:
    try:
        return {"bytes": writer.commit(position, (Written(**part) for part in parts)).bytes}
    except Exception as error:
        return failure_of(error)
