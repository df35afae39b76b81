"""Commands that operate jobs on a cluster."""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.commands.options import AsJson, JobName, KubeContext, Namespace, print_result
from genk8s.operate import control
from genk8s.operate.follow import print_log, print_stored_log
from genk8s.operate.job import Job, find_job
from genk8s.operate.progress import runs_script, stored_progress
from genk8s.operate.status import JobStatus, all_statuses, status_of
from genk8s.operate.watching import watch_status
from genk8s.terminal.job_status import describe_jobs, describe_status, status_line
from genk8s.terminal.run_summary import describe_output
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.run import SWEEP_FILE
from genk8s_trainers.sweeps.summary import describe_counts
from genk8s_trainers.utils.formatting import counted

app = typer.Typer()


@app.command("list")
def list_jobs(as_json: AsJson = False, namespace: Namespace = None, context: KubeContext = None) -> None:
    """List the namespace's jobs."""
    cluster = Cluster(namespace, context)
    statuses = all_statuses(cluster)
    text = describe_jobs(statuses) if statuses else f"There are no jobs in namespace {cluster.namespace}."
    print_result(as_json, [dataclasses.asdict(status) for status in statuses], text)


@app.command()
def status(
    name: JobName,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Go on until the job ends; exit 0 if it finished.")
    ] = False,
    as_json: AsJson = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Show how far a job is, and why it waits or failed."""
    cluster = Cluster(namespace, context)
    job = find_job(cluster, name)
    if watch:
        statuses = watch_status(cluster, job)
        last = _redraw(statuses) if sys.stdout.isatty() and not as_json else _print_changes(statuses, as_json)
        raise typer.Exit(last.exit_code)
    current = status_of(cluster, job)
    print_result(as_json, dataclasses.asdict(current), describe_status(current))


def _redraw(statuses: Iterator[JobStatus]) -> JobStatus:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as screen:
        for current in statuses:
            screen.update(Text(describe_status(current)), refresh=True)
    return current


def _print_changes(statuses: Iterator[JobStatus], as_json: bool) -> JobStatus:
    before = None
    for current in statuses:
        line = json.dumps(dataclasses.asdict(current)) if as_json else status_line(current)
        if line != before:
            print(line if as_json else f"{time.strftime('%H:%M:%S')} {line}", flush=True)
        before = line
    return current


@app.command()
def logs(
    name: JobName,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Wait for pods, and go on until the job ends.")
    ] = False,
    rank: Annotated[int | None, typer.Option(min=0, help="Only this process's lines.")] = None,
    tail: Annotated[int | None, typer.Option(min=1, help="Only the last lines.")] = None,
    stored: Annotated[bool, typer.Option("--stored", help="The run's log of all attempts, not the pods'.")] = False,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Print a job's log: its pods', or without them the one stored in its run. JOB may also be a run's location."""
    is_location = not labels.is_job_name(name) and ("/" in name or Path(name).exists())
    is_run = is_location or any(Path(name, file).is_file() for file in ("run.json", SWEEP_FILE))
    if follow and (stored or is_run):
        raise UserError("Only the pods of a job can be followed. Give a job's name without --stored, or drop --follow.")
    if is_run:
        print_stored_log(Run(name), rank, tail)
    else:
        print_log(Cluster(namespace, context), name, rank, tail, follow, stored)


@app.command()
def scale(
    name: JobName,
    size: Annotated[int | None, typer.Argument(metavar="NODES", min=0, help="Within the job's MIN:MAX.")] = None,
    nodes: Annotated[int | None, typer.Option(min=0, help="The same as NODES.")] = None,
    namespace: Namespace = None,
    context: KubeContext = None,
) -> None:
    """Change a job's number of nodes while it trains. No step is lost."""
    given = {size, nodes} - {None}
    if len(given) != 1 or (wanted := given.pop()) is None:
        raise UserError(f"Give one number of nodes, as in `genk8s scale {name} 4`.")
    cluster = Cluster(namespace, context)
    job = find_job(cluster, name)
    control.scale(cluster, job, wanted)
    change = "has" if wanted == job.size else f"goes from {job.size} to"
    print(f"{name} {change} {counted(wanted, 'node')}.")


@app.command()
def suspend(name: JobName, namespace: Namespace = None, context: KubeContext = None) -> None:
    """Save, and free the job's nodes until `genk8s resume`. No step is lost."""
    cluster = Cluster(namespace, context)
    job = find_job(cluster, name)
    control.suspend(cluster, job)
    print(f"Suspended {name}.{_what_is_saved(job)} `genk8s resume` goes on.")


@app.command()
def resume(name: JobName, namespace: Namespace = None, context: KubeContext = None) -> None:
    """Let a suspended job go on."""
    cluster = Cluster(namespace, context)
    job = find_job(cluster, name)
    control.resume(cluster, job)
    if job.after:
        print(f"{name} starts when {' and '.join(job.awaited_names)} has finished.")
    elif job.queue:
        print(f"{name} is in queue {job.queue}.")
    else:
        print(f"Resumed {name}." if job.is_suspended else f"{name} was not suspended.")


@app.command()
def cancel(name: JobName, namespace: Namespace = None, context: KubeContext = None) -> None:
    """Save, and remove the job from the cluster. Its run is kept."""
    job = control.cancel(Cluster(namespace, context), name)
    what = "sweep" if job and job.is_sweep else "run"
    kept = f" Its {what} stays at {job.run}.{_what_is_saved(job)}" if job and job.run else ""
    print(f"Removed {name}.{kept}")


def _what_is_saved(job: Job) -> str:
    try:
        progress = stored_progress(job)
    except Genk8sError:
        return ""
    if job.is_sweep:
        return f" Its trials: {describe_counts(progress.sweep)}." if progress.sweep else ""
    if runs_script(job):
        return f" Its output: {describe_output(progress.output)}."
    saved = "No step is saved" if progress.durable_step is None else f"Step {progress.durable_step} is saved"
    lost = (progress.step or 0) - (progress.durable_step or 0)
    return f" {saved}, although it had reached step {progress.step}." if lost else f" {saved}."
