"""Deleting a run: first `plan_deletion`, which removes nothing, and then `delete_run`."""

import contextlib
import dataclasses
import itertools
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.claiming import check_is_idle
from genk8s_trainers.runs.leases import LiveRunError
from genk8s_trainers.runs.output import PARTS
from genk8s_trainers.runs.ownership import own_files, vouches_for_others
from genk8s_trainers.runs.run import BEING_DELETED, RUN_ENTRIES, Run
from genk8s_trainers.store import DamagedError, is_remote
from genk8s_trainers.utils.formatting import some_of
from genk8s_trainers.utils.progress import Progress

_HEADER = "run.json"
_PASSING = ("leases/", "index/")
"""These come and go without any change to the run."""
_THREADS = 16


@dataclasses.dataclass
class Deletion:
    run: Run
    header: dict[str, Any]
    files: dict[str, int]
    """What genk8s wrote, with the sizes."""
    others: list[str]
    """The files and links that stay."""
    held_steps: list[int]
    """The checkpoints that a command, a job or another run still uses."""

    @property
    def bytes(self) -> int:
        return sum(self.files.values())

    def check_is_unused(self) -> None:
        if self.held_steps:
            raise UserError(
                f"A command, a job or another run uses step {some_of(list(map(str, self.held_steps)))} of "
                f"{self.run.url}, to sample from or as its tokenizer.\nTo delete it all the same, add --force."
            )


def plan_deletion(run: Run) -> Deletion:
    """Raises `UserError` if there is no run, if it is live, or if a later release may have added to it."""
    if (header := run.stored_header()) is None:
        raise UserError(f"There is no run at {run.url}. `genk8s runs {run.url}` lists any that lie below it.")
    with refusing_live():
        check_is_idle(run)
    return _survey(run, header)


def delete_run(deletion: Deletion, progress: Progress | None = None) -> None:
    """Remove the files of the plan. If this is broken off, nothing opens the run, and a new plan has the rest."""
    run, store, count = deletion.run, deletion.run.store, itertools.count(1)

    def remove(keys: list[str]) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            for _ in pool.map(lambda key: store.delete([key]), keys):
                if progress:
                    progress(min(next(count), len(deletion.files)), len(deletion.files))

    # The lease keeps a job from starting until the mark does.
    with refusing_live(), run.leases.held(f"delete-{uuid.uuid4().hex}"):
        added = _survey(run, deletion.header).files.keys() - deletion.files.keys()
        if any(not key.startswith(_PASSING) and not key.endswith(".partial") for key in added):
            raise UserError(f"{run.url} has changed since it was listed, so nothing was deleted. Try again.")
        store.write_json(_HEADER, deletion.header | {BEING_DELETED: True})
    keys = [key for key in {*deletion.files, *added} if key != _HEADER]
    remove([key for key in keys if not vouches_for_others(key)])
    remove([key for key in keys if vouches_for_others(key)])
    # In a folder, half-written files are among the keys.
    for prefix in ("checkpoints/", "snapshots/", PARTS) if is_remote(store.url) else ():
        store.abort_uploads(prefix)
    store.drop_empty_folders(RUN_ENTRIES)
    store.delete([_HEADER])


def _survey(run: Run, header: dict[str, Any]) -> Deletion:
    inventory = run.store.inventory()
    sizes = {key: size for key, size in inventory.items() if size is not None}
    if _HEADER not in sizes:
        raise DamagedError(f"{run.url}/{_HEADER} is a link, or has gone. Give the run's own folder.")
    own = own_files(run.store, sizes)
    held = {entry.step for index in (run.checkpoints, run.snapshots) for entry in index.folders() if entry.is_held}
    files = {key: size for key, size in sizes.items() if key in own}
    others = [key for key in inventory if key not in own]
    return Deletion(run, header, files, others, [] if header.get(BEING_DELETED) else sorted(held))


@contextlib.contextmanager
def refusing_live() -> Iterator[None]:
    try:
        yield
    except LiveRunError as error:
        what = str(error).splitlines()[0]
        raise LiveRunError(f"{what}\nStop that first, with Ctrl-C or `genk8s cancel JOB`.") from None
