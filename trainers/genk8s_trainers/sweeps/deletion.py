"""Deleting a sweep with all its trials."""

import dataclasses
import re

from genk8s_trainers.runs.deletion import Deletion, delete_run, plan_deletion, refusing_live
from genk8s_trainers.runs.ownership import own_files
from genk8s_trainers.runs.run import SWEEP_FILE, WRITTEN_FIRST
from genk8s_trainers.store.records import read_all
from genk8s_trainers.sweeps.record import CLAIMS, RESULTS, TRIALS, Sweep, trial_name
from genk8s_trainers.utils.progress import Progress

_RECORDS = re.compile(
    rf"{RESULTS}\d+-\d{{3}}\.json|{CLAIMS}\d{{5}}(\.after-[0-9a-f]+)?|jobs/[^/]+/starts/\d{{3}}-\d+/[0-9a-f]{{32}}"
)


@dataclasses.dataclass
class SweepDeletion:
    sweep: Sweep
    trials: list[Deletion]
    files: dict[str, int]
    """What genk8s wrote beside the trials."""
    others: list[str]
    """The files and links that stay."""

    @property
    def bytes(self) -> int:
        return sum(self.files.values()) + sum(trial.bytes for trial in self.trials)

    def check_is_unused(self) -> None:
        for trial in self.trials:
            trial.check_is_unused()


def plan_sweep_deletion(sweep: Sweep) -> SweepDeletion:
    """Raises `UserError` if the sweep or a trial is live, or if genk8s did not write it."""
    count = len(definition.trials) if (definition := sweep.definition()) else 0
    with refusing_live():
        sweep.leases.check(None)
    inventory = sweep.store.inventory()
    # A trial that is a link has no files here, and belongs to another place.
    numbers = [number for number in range(count) if f"{TRIALS}{trial_name(number)}/run.json" in inventory]
    trials = read_all(lambda number: plan_deletion(sweep.run_of(number)), numbers)
    of_trials = {f"{each.run.url.removeprefix(f'{sweep.url}/')}/{key}" for each in trials for key in each.files}
    sizes = {key: size for key, size in inventory.items() if size is not None and key not in of_trials}
    own = own_files(sweep.store, sizes) | set(filter(_RECORDS.fullmatch, sizes)) | {SWEEP_FILE}
    others = [key for key in inventory if key not in own and key not in of_trials]
    return SweepDeletion(sweep, trials, {key: size for key, size in sizes.items() if key in own}, others)


def delete_sweep(deletion: SweepDeletion, progress: Progress | None = None) -> None:
    """The results go first, so that a sweep that is half deleted names no winner whose run is gone."""
    sweep = deletion.sweep
    with refusing_live(), sweep.leases.held("delete"):
        sweep.store.delete(key for key in deletion.files if key != SWEEP_FILE)
        for number, trial in enumerate(deletion.trials, 1):
            delete_run(trial)
            if progress:
                progress(number, len(deletion.trials))
    sweep.store.drop_empty_folders([*WRITTEN_FIRST, *(name.rstrip("/") for name in (TRIALS, RESULTS, CLAIMS))])
    sweep.store.delete([SWEEP_FILE])
