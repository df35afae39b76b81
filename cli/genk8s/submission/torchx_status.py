"""A submitted job in TorchX's terms, for `torchx status`, `list`, `log` and `run --wait`."""

import re
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from torchx.schedulers.api import DescribeAppResponse, ListAppResponse
from torchx.specs import AppState, ReplicaStatus, Role, RoleStatus

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.operate.job import Pod, find_pods, get_job
from genk8s.operate.pod_logs import read_log
from genk8s.operate.status import JobState, all_statuses, status_of

_STATES = {
    JobState.STARTING: AppState.RUNNING,
    JobState.RUNNING: AppState.RUNNING,
    JobState.FINISHING: AppState.RUNNING,
    JobState.CANCELLING: AppState.CANCELLED,
    JobState.FINISHED: AppState.SUCCEEDED,
    JobState.FAILED: AppState.FAILED,
}
_PHASES = {"Running": AppState.RUNNING, "Succeeded": AppState.SUCCEEDED, "Failed": AppState.FAILED}
_POLL_SECONDS = 1.0


def describe_job(cluster: Cluster, name: str) -> DescribeAppResponse | None:
    job = get_job(cluster, name)
    if job is None:
        return None
    status = status_of(cluster, job)
    # The pods come oldest first, so a replacement wins over the earlier pod with its index.
    pods = {pod.index: pod for pod in find_pods(cluster, name, labels.WORKER)}
    replicas = [
        ReplicaStatus(index, _PHASES.get(pod.phase, AppState.PENDING), labels.WORKER, pod.name)
        for index, pod in sorted(pods.items())
    ]
    return DescribeAppResponse(
        app_id=f"{cluster.namespace}:{name}",
        state=_STATES.get(status.state, AppState.PENDING),
        num_restarts=status.restarts or 0,
        msg=status.reason or str(status.state),
        roles=[Role(labels.WORKER, next((pod.container["image"] for pod in pods.values()), ""), num_replicas=job.size)],
        roles_statuses=[RoleStatus(labels.WORKER, replicas)],
    )


def list_jobs(cluster: Cluster) -> list[ListAppResponse]:
    return [
        ListAppResponse(f"{status.namespace}:{status.name}", _STATES.get(status.state, AppState.PENDING))
        for status in all_statuses(cluster)
    ]


def replica_lines(
    cluster: Cluster, name: str, index: int, regex: str | None, since: datetime | None, follow: bool
) -> Iterator[str]:
    """The log of the latest worker of this index."""

    def latest() -> Pod | None:
        pods = reversed(find_pods(cluster, name, labels.WORKER))
        return next((pod for pod in pods if pod.index == index and pod.has_log), None)

    while not (pod := latest()):
        job = get_job(cluster, name)
        if not follow or job is None or job.has_ended:
            return
        time.sleep(_POLL_SECONDS)
    start = since.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ") if since else None
    for line in read_log(cluster, pod, None, start, follow=follow):
        if not regex or re.search(regex, line.text):
            yield f"{line.text}\n"
