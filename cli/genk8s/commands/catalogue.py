"""Commands that list and delete runs."""

import dataclasses
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

import typer

from genk8s.cluster.places import all_workloads, platform_bucket
from genk8s.commands.options import AsJson, KubeContext, Namespace, open_run, print_json, print_result
from genk8s.operate.job import Job
from genk8s.selecting import FIELDS, Column, Condition, column_for, ordered
from genk8s.terminal.progress_bar import showing_progress
from genk8s.terminal.run_summary import note, printable
from genk8s.terminal.run_table import describe_deletion, describe_runs
from genk8s_trainers.errors import Genk8sError, UserError, unknown
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.catalogue import STATES, Listing, listing_of
from genk8s_trainers.runs.deletion import delete_run, plan_deletion
from genk8s_trainers.runs.finding import find_runs
from genk8s_trainers.runs.scores import BY_COMMAND, DURING_TRAINING, MAIN_SCORES
from genk8s_trainers.store import is_remote, open_store
from genk8s_trainers.sweeps.deletion import SweepDeletion, delete_sweep, plan_sweep_deletion
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.utils.formatting import binary_size, counted
from genk8s_trainers.utils.progress import LoggedProgress

app = typer.Typer()

_LOCAL_RUNS = "runs"
_NOT_RUNS = ("data", "weights")
"""The folders of the platform's bucket that may hold very many others, and no run."""


@app.command()
def runs(
    prefix: Annotated[
        str | None, typer.Argument(help="A folder or s3:// URL; by default ./runs and the platform's bucket.")
    ] = None,
    shown: Annotated[
        list[str] | None, typer.Option("--score", "--show", metavar="KEY", help="A score or a setting to show.")
    ] = None,
    sort: Annotated[
        str, typer.Option(metavar="KEY", help="A score, a setting, name, family, state, step, best, size or age.")
    ] = "age",
    reverse: Annotated[bool, typer.Option("--reverse", help="Put the highest first.")] = False,
    states: Annotated[list[str] | None, typer.Option("--state", help="Only runs in this state.")] = None,
    families: Annotated[list[str] | None, typer.Option("--family", help="Only runs of this family.")] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="TEST", help="Only runs that pass, as in optim.lr=0.001 or 'age>7d'.")
    ] = None,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """List the runs below a folder or a prefix, at any depth, with their state, step, scores, size and age."""
    conditions = [Condition.parse(text) for text in where or ()]
    for state in set(states or ()) - set(STATES):
        raise unknown("state", state, STATES)
    if prefix is None:
        places, found = _at_usual_places(namespace, context)
    else:
        places, found = [prefix], _listed(prefix)
    if not found:
        print_result(as_json, [], printable(f"There are no runs in {' or '.join(places)}."))
        return
    names = [*(shown or _usual_scores(found)), sort, *(condition.key for condition in conditions)]
    columns = {name: column_for(name, found) for name in names}
    chosen = [
        run
        for run in found
        if (not states or run.state in states)
        and (not families or run.family in families)
        and all(condition.holds(columns[condition.key].of(run)) for condition in conditions)
    ]
    chosen = ordered(chosen, columns[sort], reverse)
    if as_json:
        print_json([dataclasses.asdict(run) for run in chosen])
    elif chosen:
        extra: dict[str, Column] = {column.name: column for column in columns.values() if column.name not in FIELDS}
        print(describe_runs(chosen, list(extra.values())))
    else:
        print(f"None of the {counted(len(found), 'run')} passes these filters.")


def _listed(prefix: str, skipped: Collection[str] = ()) -> list[Listing]:
    store = open_store(prefix)
    if not (is_remote(prefix) or Path(store.url).is_dir()):
        raise UserError(f"There is no folder {prefix}. Give a folder or an s3:// URL that holds runs.")
    with showing_progress("Reading runs", as_json=True) as bar:
        return find_runs(store, listing_of, bar or LoggedProgress("Read", "folders"), skipped)


def _at_usual_places(namespace: str | None, context: str | None) -> tuple[list[str], list[Listing]]:
    """The places where `run` and `submit` put runs by default. A cluster out of reach does not hide the local ones."""
    places, found = [f"./{_LOCAL_RUNS}"], _listed(_LOCAL_RUNS) if Path(_LOCAL_RUNS).is_dir() else []
    try:
        if bucket := platform_bucket(namespace, context):
            found += _listed(bucket, _NOT_RUNS)
            places.append(bucket)
    except Genk8sError as error:
        if not found:
            raise
        note(f"The platform's bucket is left out. {error}")
    # Each is named so that another command takes it.
    return places, [dataclasses.replace(run, name=run.run) for run in found]


def _usual_scores(found: Sequence[Listing]) -> list[str]:
    """The loss, and the main score of each kind of evaluation."""
    known = dict.fromkeys(name for run in found for name in run.scores)
    names = [name for name in ("loss",) if name in known]
    for kind in (DURING_TRAINING, BY_COMMAND):
        names += [name for name in (*MAIN_SCORES, *known) if name in known and name.startswith(kind)][:1]
    return names


@app.command()
def delete(
    locations: Annotated[list[str], typer.Argument(metavar="RUN...", help="Folders, s3:// URLs or jobs' names.")],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Even if a job or another run uses a checkpoint.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Delete runs or sweeps for good, after showing what that frees. It refuses a live one, and keeps your files."""
    opened = (open_run(location, namespace, context) for location in locations)
    chosen = list({_place_of(run.url): run for run in opened}.values())
    deletions = [plan_sweep_deletion(sweep) if (sweep := Sweep.at(run.url)) else plan_deletion(run) for run in chosen]
    check_no_job_uses(chosen, namespace, context)
    for deletion in () if force else deletions:
        deletion.check_is_unused()
    print(*map(describe_deletion, deletions), sep="\n")
    total = sum(deletion.bytes for deletion in deletions)
    count = sum(len(deletion.trials) if isinstance(deletion, SweepDeletion) else 1 for deletion in deletions)
    confirm(f"Delete {counted(count, 'run')} for good, and free {binary_size(total)}?", yes)
    for run, deletion in zip(chosen, deletions, strict=True):
        with showing_progress("Deleting", as_json=False) as bar:
            if isinstance(deletion, SweepDeletion):
                delete_sweep(deletion, bar or LoggedProgress("Deleted", "trials"))
            else:
                delete_run(deletion, bar or LoggedProgress("Deleted", "files"))
        print(printable(f"Deleted {run.url}, which frees {binary_size(deletion.bytes)}."))


def confirm(question: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise UserError("There is no terminal to ask on, so nothing was deleted. Add --yes to delete without asking.")
    typer.confirm(question, abort=True)


def check_no_job_uses(chosen: Sequence[Run], namespace: str | None, context: str | None) -> None:
    """A job that is queued, suspended or between pods holds no lease, and would find its run gone."""
    if not (remote := {run.url for run in chosen if is_remote(run.url)}):
        return
    try:
        jobs = list(map(Job, all_workloads(namespace, context)))
    except UserError as error:
        note(f"Whether a job that has no pods now uses this is not known. {error}")
        return
    for job in jobs:
        if job.run and not job.has_ended and (url := _place_of(job.run)) in remote:
            raise UserError(f"The job {job.name} uses {url}, and has not ended. First: genk8s cancel {job.name}")


def _place_of(location: str) -> str:
    return open_store(location).url if is_remote(location) else str(Path(location).resolve())
