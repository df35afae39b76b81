"""Polling a job until it ends."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from genk8s.cluster.client import Cluster, RefusedError
from genk8s.operate.job import Job, get_job
from genk8s.operate.status import JobStatus, status_of
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError

T = TypeVar("T")

_OUTAGE_SECONDS = 600.0
_STATUS_SECONDS = 2.0


def poll(look: Callable[[], T], seconds: float) -> Iterator[T]:
    """Call `look` repeatedly and yield its results. A short outage, as when a laptop changes networks, is retried."""
    away_since = None
    while True:
        try:
            seen = look()
        except RefusedError:
            raise
        except Genk8sError as error:
            if away_since is None:
                away_since = time.monotonic()
                note(f"{error} Retrying.")
            elif time.monotonic() - away_since > _OUTAGE_SECONDS:
                raise
        else:
            away_since = None
            yield seen
        time.sleep(seconds)


def refresh(cluster: Cluster, job: Job) -> Job | None:
    """Read the job again. Return None if it is gone, even if another job has taken its name."""
    current = get_job(cluster, job.name)
    return current if current and current.uid == job.uid else None


def cancelled(job: Job) -> Genk8sError:
    return Genk8sError(f"The job {job.name} was cancelled.")


def watch_status(cluster: Cluster, job: Job) -> Iterator[JobStatus]:
    """Yield the job's status at regular intervals until it has ended."""

    def look() -> JobStatus | None:
        current = refresh(cluster, job)
        return status_of(cluster, current) if current else None

    for status in poll(look, _STATUS_SECONDS):
        if status is None:
            raise cancelled(job)
        yield status
        if status.has_ended:
            return
