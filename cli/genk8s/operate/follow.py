"""Printing a job's log, for `genk8s logs` and `genk8s submit --follow`."""

from collections import deque
from collections.abc import Iterable

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.cluster.lookup import find_run
from genk8s.operate.job import Job, find_job, find_pods, get_job, no_such_job
from genk8s.operate.logs import follow_lines, pod_lines, stored_lines
from genk8s.operate.progress import open_run_of
from genk8s.operate.status import JobState, status_of
from genk8s.operate.watching import cancelled, refresh
from genk8s.terminal.run_summary import note, printable
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.sweeps.record import Sweep


def follow_job(cluster: Cluster, name: str) -> None:
    """Print the job's log until it ends, and raise unless it finished. Ctrl-C leaves the job running."""
    job = find_job(cluster, name)
    _follow(cluster, job, None, None)
    ended = refresh(cluster, job)
    if ended is None or ended.is_deleted:
        raise cancelled(job)
    status = status_of(cluster, ended)
    if status.state == JobState.FAILED:
        failure = UserError if status.is_users_mistake else Genk8sError
        raise failure(printable(f"The job {name} failed. {status.reason}"))
    note(f"The job {name} has finished.")


def print_log(cluster: Cluster, name: str, rank: int | None, tail: int | None, follow: bool, stored: bool) -> None:
    job = get_job(cluster, name)
    if job is None:
        location = find_run(name, cluster.namespace, cluster.context)
        if location == name or not (Run(location).exists() or Sweep.at(location)):
            raise no_such_job(cluster, name)
        note(f"There is no job {name} now, so this is the log stored in {location}.")
        print_stored_log(Run(location), rank, tail)
    elif stored:
        print_stored_log(open_run_of(job), rank, tail)
    elif follow and not job.has_ended:
        _follow(cluster, job, rank, tail)
    else:
        pods = [pod for pod in find_pods(cluster, name, labels.WORKER) if pod.has_log]
        if not _print(pod_lines(cluster, pods, rank, tail), tail):
            _fall_back(cluster, job, rank, tail)


def print_stored_log(run: Run, rank: int | None, tail: int | None) -> None:
    if not _print(stored_lines(run, rank), tail):
        whose = "" if rank is None else f" of rank {rank}"
        what = "sweep" if Sweep.at(run.url) else f"{run.family} run"
        raise UserError(f"The {what} at {run.url} has no log{whose}. `genk8s inspect` lists its attempts.")


def _follow(cluster: Cluster, job: Job, rank: int | None, tail: int | None) -> None:
    try:
        _print(follow_lines(cluster, job, rank, tail), None)
    except KeyboardInterrupt:
        note(f"The job {job.name} goes on. `genk8s logs --follow` watches it again, and `genk8s cancel` ends it.")
        raise


def _fall_back(cluster: Cluster, job: Job, rank: int | None, tail: int | None) -> None:
    status = status_of(cluster, job)
    whose = "a log" if rank is None else f"a log of rank {rank}"
    if job.run and not status.store_error and _print(stored_lines(open_run_of(job), rank), tail):
        note(f"No pod has {whose}, so this is the one stored in {job.run}.")
        return
    waiting = "" if status.has_ended else " --follow waits for one."
    note(f"No pod has {whose}.{waiting} The job's state is {status.state}. {status.reason or ''}".rstrip())
    if status.store_error:
        note(f"The stored log cannot be read. {status.store_error}")


def _print(lines: Iterable[str], tail: int | None) -> bool:
    """Print the lines, or only the last `tail` of them, and return whether there were any."""
    line = None
    for line in lines if tail is None else deque(lines, tail):
        print(printable(line), flush=True)
    return line is not None
