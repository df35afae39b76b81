"""The one pod of a job that uses the Kubernetes API. It runs none of the user's code, and may be restarted at any time.

It starts a job that waits for others, suspends for a while one that holds nodes and has too few to train, and shrinks
one that Kueue has requeued for training below its full size. It exits 0 when none of these can happen any more.
"""

import collections
import functools
import signal
import sys
import time
from collections.abc import Callable

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.operate import chain
from genk8s.operate.job import Job, annotating, change_job
from genk8s.operate.job_snapshot import JobSnapshot, find_admissions, glance
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family.run_spec import Parser
from genk8s_trainers.launcher.rendezvous.query import query
from genk8s_trainers.utils.formatting import counted, duration
from genk8s_trainers.utils.pod import LEFT, fail

_POLL_SECONDS = 5.0
_MOST_FAILED_POLLS = 12
"""After these it exits, so that `genk8s status` shows the error. Kubernetes starts it again."""
_KUEUE_IS_STOPPING = "kueue.x-k8s.io/stopping"


class Supervisor:
    def __init__(
        self, cluster: Cluster, name: str, job_id: str, patience: int, refused: Callable[[], set[str]]
    ) -> None:
        """`refused` gives the nodes that the job has put aside. Their pods run, but cannot train."""
        self._refused = refused
        self._cluster, self._entry, self._patience = cluster, f"{name}/{job_id}", patience
        self._short_since: float | None = None
        # The pods of a job that has just been requeued may be leaving at one look, so the look before counts too.
        self._running: collections.deque[int] = collections.deque(maxlen=2)

    def tend(self, now: float) -> bool:
        """Look once and act. False if there is nothing left to wait for."""
        # The workload is created after its supervisor.
        if (job := chain.find_earlier(self._cluster, self._entry)) is None:
            return True
        if job.has_ended or job.is_deleted:
            return False
        if job.is_gated:
            if chain.review(self._cluster, job):
                return self.tend(now)
            if job.after or labels.HELD in job.annotations:
                return True
            chain.start(self._cluster, job)
            _say(f"Started {job.name}.")
            return self.tend(now)
        least, most = job.size_range
        may_shrink = bool(job.queue and job.run) and least < most and job.kind != "trainjob"
        if not (self._patience or may_shrink) or (snapshot := glance(self._cluster, job)).has_ended:
            return False
        if job.queue:
            self._fit_to_nodes(snapshot)
        else:
            self._limit_idling(snapshot, now)
        return True

    def _limit_idling(self, snapshot: JobSnapshot, now: float) -> None:
        job, workers = snapshot.job, snapshot.workers
        if job.retry_at and now >= job.retry_at:
            self._pause(job, None)
            _say("Asking for nodes again.")
        refused = self._refused() if snapshot.running >= job.size_range[0] else set()
        usable = sum(pod.is_running and pod.node not in refused for pod in workers)
        is_short = usable < job.size_range[0] and not any(pod.has_succeeded for pod in workers)
        if job.is_suspended or not (is_short and any(pod.is_present for pod in workers)):
            self._short_since = None
        elif self._short_since is None:
            self._short_since = now
        elif now - self._short_since >= self._patience:
            self._pause(job, now + self._patience)
            self._short_since = None
            _say(f"Only {usable} of {job.size_range[0]} pods can train. Pausing for {duration(self._patience)}.")

    def _pause(self, job: Job, until: float | None) -> None:
        retry = annotating({labels.RETRY_AT: None if until is None else str(int(until))})
        change_job(self._cluster, job, job.suspension_patch(until is not None) | retry)

    def _fit_to_nodes(self, snapshot: JobSnapshot) -> None:
        """Kueue would admit the job at the same size again, and requeue it again, for as long as a node is missing."""
        job = snapshot.job
        if not job.is_suspended:
            self._running.append(snapshot.running)
        elif job.size_range[0] <= (size := max(self._running, default=0)) < job.size:
            admission = find_admissions(self._cluster).get(job.uid)
            if admission and admission.has_timed_out and _KUEUE_IS_STOPPING not in job.annotations:
                change_job(self._cluster, job, job.size_patch(size))
                self._running.clear()
                _say(f"Kueue has requeued the job, which now asks for the {counted(size, 'node')} that it had.")


def refused_nodes(job_id: str, host: str, port: int) -> set[str]:
    return {finding.node for finding in query(job_id, host, port).evictions}


def _say(text: str) -> None:
    print(time.strftime("%H:%M:%S"), text, flush=True)


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(LEFT))
    parser = Parser("python -m genk8s.operate.supervisor", __doc__)
    parser.add_argument("name", help="The job's.")
    parser.add_argument("--job-id", required=True)
    parser.add_argument("--patience", type=int, default=0, help="Seconds for which it may idle below MIN; 0 is always.")
    try:
        options = parser.parse_args()
        refused = functools.partial(
            refused_nodes, options.job_id, labels.rendezvous_name(options.name), labels.RENDEZVOUS_PORT
        )
        supervisor, failures = Supervisor(Cluster(), options.name, options.job_id, options.patience, refused), 0
        while True:
            try:
                if not supervisor.tend(time.time()):
                    return 0
                failures = 0
            except Genk8sError as error:
                if (failures := failures + 1) >= _MOST_FAILED_POLLS:
                    raise
                _say(str(error))
            time.sleep(_POLL_SECONDS)
    except Genk8sError as error:
        return fail(str(error), 1)


if __name__ == "__main__":
    sys.exit(main())
