"""Storing the whole state from one rank, or one node if it is sharded, when no group is left to train on with it."""

import dataclasses
import logging
import threading
from collections.abc import Callable
from typing import Any

import torch

from genk8s_trainers.checkpoints.save import Position, Writer
from genk8s_trainers.checkpoints.shards import Groups
from genk8s_trainers.distributed.world import GroupBrokenError, World
from genk8s_trainers.engine.save_stats import failure_of
from genk8s_trainers.engine.saver import SNAPSHOT, next_save, prune
from genk8s_trainers.engine.staging import RESCUE_PREFIX, Staging, write_together
from genk8s_trainers.engine.trainer import Trainer
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.manifest import SNAPSHOTS

log = logging.getLogger(__name__)


class Rescue:
    """Those that hold the state elect one writer through the store. A sharded node's processes run theirs together."""

    def __init__(self, trainer: Trainer, rank: int, must_hurry: threading.Event) -> None:
        self._trainer, self._writer, self._stats = trainer, trainer.writer, trainer.notes.saves
        self._rank, self._must_hurry, self._node = rank, must_hurry, trainer.job.node
        self._team = self._node.hosts.for_another_thread() if self._node else World.alone(torch.device("cpu"))
        self._called_off, self._is_staged = threading.Event(), threading.Event()

    def call_off(self) -> None:
        self._called_off.set()

    def await_staging(self) -> None:
        """After this and `call_off`, the state may change."""
        if self._node:
            self._is_staged.wait()

    def run(self) -> bool:
        """Say whether it stored the state. A store that is down is waited for until the node must hurry."""
        try:
            return self._run()
        except (SupersededError, GroupBrokenError):
            return False
        finally:
            self._is_staged.set()
            self._stats.is_waiting = False

    def _run(self) -> bool:
        state, stats, team, step = self._trainer.state, self._stats, self._team, self._trainer.state.step
        position, kinds = next_save(self._writer, state, stats, may_log=False)
        is_saved, kinds = team.from_rank_0(lambda: (step == (stats.step or 0), kinds))
        if is_saved:
            return False
        write = self._prepare(self._writer, position, state.groups)
        snapshot_writer = dataclasses.replace(self._writer, kind=SNAPSHOTS)
        write_snapshot = self._prepare(snapshot_writer, position, state.averaged) if SNAPSHOT in kinds else None
        self._is_staged.set()
        tries = stats.tries(self._writer.config.checkpoint, self._must_hurry.wait)
        while True:
            if any(team.any(not next(tries, False) or self._called_off.is_set())):
                return False
            result = team.from_rank_0(lambda: self._stand_for_election(step))
            if result.get("has_lost") or result.get("is_superseded"):
                return False
            if "error" not in (result := result or write()):
                break
            stats.note_failure(step, result)
            if any(team.any(self._must_hurry.is_set())):
                return False
        stats.note_success(step, result["bytes"])
        stats.unfinished = []
        if write_snapshot and "error" in (result := write_snapshot()):
            stats.note_failed_snapshot(step, result["error"])
        if team.rank == 0:
            log.warning("Saved step %d, the last that was finished.", step)
            prune(self._writer)
        return team.rank == 0

    def _stand_for_election(self, step: int) -> dict[str, Any]:
        run, attempt = self._writer.run, self._writer.attempt
        try:
            Attempt(run.store, attempt).check_current()
            return {} if run.checkpoints.elect_emergency_saver(step, attempt, self._rank) else {"has_lost": True}
        except Genk8sError as error:
            return failure_of(error)

    def _prepare(self, writer: Writer, position: Position, groups: Groups) -> Callable[[], dict[str, Any]]:
        """A function that tries to write these tensors, with the result of `write_together`."""
        if self._node:
            files = Staging(self._trainer.state.layout, groups, self._node.hosts, is_rescue=True).fill()
            return lambda: write_together(lambda: writer, files, position, self._team, lambda: None)

        def check() -> None:
            if self._called_off.is_set():
                raise SupersededError

        def write_alone() -> dict[str, Any]:
            try:
                return {"bytes": writer.write_alone(position, groups, RESCUE_PREFIX, check).bytes}
            except SupersededError:
                raise
            except Genk8sError as error:
                return failure_of(error)

        return write_alone
