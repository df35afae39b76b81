"""Storing the whole state from one rank, when no group is left to train on with it."""

import dataclasses
import logging
import threading

from genk8s_trainers.checkpoints.save import Writer
from genk8s_trainers.engine.save_stats import SaveStats, failure_of
from genk8s_trainers.engine.saver import SNAPSHOT, next_save, prune
from genk8s_trainers.engine.state import State
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.runs.attempts import Attempt, SupersededError
from genk8s_trainers.runs.manifest import SNAPSHOTS

log = logging.getLogger(__name__)

_PREFIX = "rescue-"
"""The files get other names, because a save of the same step may have been under way."""


def rescue(
    writer: Writer, state: State, stats: SaveStats, rank: int, called_off: threading.Event, must_hurry: threading.Event
) -> bool:
    """Say whether this rank stored the state. The ranks that hold it elect one writer through the store.

    The state must not change until `called_off` is set. A store that is down is waited for until `must_hurry` is.
    """

    def check() -> None:
        if called_off.is_set():
            raise SupersededError

    step = state.step
    if step == (stats.step or 0):
        return False
    position, kinds = next_save(writer, state, stats, may_log=False)
    for _ in stats.tries(writer.config.checkpoint, must_hurry.wait):
        try:
            check()
            Attempt(writer.run.store, writer.attempt).check_current()
            if not writer.run.checkpoints.elect_emergency_saver(step, writer.attempt, rank):
                return False
            manifest = writer.write_alone(position, state.groups, _PREFIX, check)
            break
        except SupersededError:
            return False
        except Genk8sError as error:
            stats.note_failure(step, failure_of(error))
            if must_hurry.is_set():
                return False
    else:
        return False
    stats.note_success(step, manifest.bytes)
    stats.unfinished = []
    log.warning("Saved step %d, the last that was finished.", step)
    if SNAPSHOT in kinds:
        try:
            dataclasses.replace(writer, kind=SNAPSHOTS).write_alone(position, state.averaged, _PREFIX, check)
        except SupersededError:
            return True
        except Genk8sError as error:
            stats.note_failed_snapshot(step, str(error))
    prune(writer)
    return True
