"""What `genk8s status` and `genk8s list` report."""

import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor
from enum import StrEnum
from typing import Any

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster
from genk8s.cluster.lookup import workloads
from genk8s.operate import diagnosis
from genk8s.operate.job import Job, Pod
from genk8s.operate.job_snapshot import JobSnapshot, observe
from genk8s.operate.progress import JobProgress, read_progress
from genk8s_trainers.errors import UserError


class JobState(StrEnum):
    QUEUED = "queued"
    WAITING = "waiting"
    """For an earlier job, or because fewer pods run than it needs."""
    STARTING = "starting"
    """Its pods run, and do not train yet."""
    RUNNING = "running"
    SUSPENDING = "suspending"
    SUSPENDED = "suspended"
    CANCELLING = "cancelling"
    FINISHING = "finishing"
    FINISHED = "finished"
    FAILED = "failed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobStatus:
    name: str
    namespace: str
    kind: str
    task: str | None
    family: str | None
    run: str | None
    created: float
    state: JobState
    reason: str | None
    after: list[str]
    """The jobs that it still waits for."""
    nodes: int
    running_nodes: int
    min_nodes: int
    max_nodes: int
    gpus: int
    """The number of GPUs that the running pods hold."""
    step: int | None
    total_steps: int | None
    loss: float | None
    seconds_left: float | None
    durable_step: int | None
    output: dict[str, Any] | None
    sweep: dict[str, Any] | None
    """For a sweep, what `inspect` says of it, without the list of trials."""
    restarts: int | None
    network: dict[str, Any] | None
    bad_nodes: list[dict[str, Any]]
    store_error: str | None
    is_users_mistake: bool
    pods: list[dict[str, str | None]]

    @property
    def has_ended(self) -> bool:
        return self.state in (JobState.FINISHED, JobState.FAILED)

    @property
    def exit_code(self) -> int:
        """The exit code of a command that has waited for the job to end."""
        return 0 if self.state == JobState.FINISHED else UserError.exit_code if self.is_users_mistake else 1


def status_of(cluster: Cluster, job: Job) -> JobStatus:
    return _read(cluster, observe(cluster, [job])[0])


def all_statuses(cluster: Cluster) -> list[JobStatus]:
    """Return the status of every job in the namespace, oldest first."""
    jobs = sorted(map(Job, workloads(cluster)), key=lambda job: (job.created, job.name))
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(lambda snapshot: _read(cluster, snapshot), observe(cluster, jobs)))


def _read(cluster: Cluster, snapshot: JobSnapshot) -> JobStatus:
    return assess(snapshot, read_progress(cluster, snapshot.job, snapshot.workers))


def assess(snapshot: JobSnapshot, progress: JobProgress) -> JobStatus:
    job = snapshot.job
    state, reason = judge(snapshot, progress)
    if (lost := diagnosis.why_lost(snapshot.workers)) and lost != reason:
        reason = f"{reason} {lost}" if reason else lost
    return JobStatus(
        name=job.name,
        namespace=job.manifest["metadata"]["namespace"],
        kind=job.kind,
        task=job.annotations.get(labels.TASK),
        family=job.annotations.get(labels.FAMILY),
        run=job.run,
        created=job.created,
        state=state,
        reason=reason and diagnosis.with_memory_advice(snapshot, reason),
        after=[] if job.has_ended else job.awaited_names,
        nodes=job.size,
        running_nodes=snapshot.running,
        min_nodes=job.size_range[0],
        max_nodes=job.size_range[1],
        gpus=sum(pod.gpus for pod in snapshot.workers if pod.is_running),
        step=progress.step,
        total_steps=progress.total_steps,
        loss=progress.loss,
        seconds_left=progress.seconds_left if state == JobState.RUNNING else None,
        durable_step=progress.durable_step,
        output=progress.output,
        sweep=progress.sweep,
        restarts=progress.restarts,
        network=progress.network,
        bad_nodes=[node for node in progress.nodes if node["cause"] or node["suspected"] or node["evicted"]],
        store_error=progress.unread,
        is_users_mistake=state == JobState.FAILED and _is_users_mistake(snapshot, progress),
        pods=[_describe_pod(pod) for pod in sorted(snapshot.pods, key=lambda pod: (not pod.is_worker, pod.index))],
    )


def judge(snapshot: JobSnapshot, progress: JobProgress) -> tuple[JobState, str | None]:
    job = snapshot.job
    saving = diagnosis.why_leaving(snapshot)
    if job.is_deleted:
        return JobState.CANCELLING, saving
    if snapshot.has_succeeded or (progress.is_complete and snapshot.is_stranded):
        return JobState.FINISHED, None
    if snapshot.has_ended:
        failure = job.failure or {}
        told = diagnosis.out_of_memory(snapshot.workers) or progress.failure or diagnosis.why_died(snapshot.workers)
        return JobState.FAILED, told or failure.get("message") or failure.get("reason")
    is_held = not snapshot.admission.is_active if snapshot.admission else job.is_suspended and not job.queue
    if job.retry_at:
        return JobState.WAITING, diagnosis.why_paused(snapshot, job.retry_at)
    if job.is_gated and labels.HELD not in job.annotations:
        return JobState.WAITING, diagnosis.why_gated(snapshot)
    if is_held or job.is_gated:
        return (JobState.SUSPENDING, saving) if saving else (JobState.SUSPENDED, "`genk8s resume` goes on.")
    if job.is_suspended:
        return JobState.QUEUED, diagnosis.why_queued(snapshot)
    # A training job is done once any pod succeeds. The pods of a batch job finish one by one.
    succeeded = sum(pod.has_succeeded for pod in snapshot.workers)
    if progress.is_complete or (snapshot.has_finishing_pod if job.run else succeeded >= job.size):
        return JobState.FINISHING, None
    has_enough = snapshot.running + succeeded >= job.size_range[0]
    is_training = has_enough and progress.is_training
    reason = diagnosis.why_waiting(snapshot, time.time() if is_training else progress.began)
    # A startup failure is over once a later attempt has begun and all the job's pods are running.
    if (failed := progress.startup_failure) and (failed.time > progress.began or snapshot.running < job.size):
        reason = f"Pod {failed.host} could not start: {failed.message}"
    if not has_enough:
        return JobState.WAITING, reason
    if is_training:
        return JobState.RUNNING, progress.trouble or reason
    return JobState.STARTING, progress.trouble or reason or "The pods are connecting, and loading the model and data."


def _is_users_mistake(snapshot: JobSnapshot, progress: JobProgress) -> bool:
    if progress.failure or progress.unread:
        return progress.is_users_mistake
    # A run that gives up records the reason. Without that record, exit code 2 means that the launcher rejected its
    # input.
    return snapshot.has_refused_pod


def _describe_pod(pod: Pod) -> dict[str, str | None]:
    state = pod.container_status.get("state", {})
    detail = (state.get("waiting") or state.get("terminated") or {}).get("reason")
    return {
        "name": pod.name,
        "role": pod.labels.get(labels.ROLE),
        "state": "Lost" if pod.is_lost else "Terminating" if pod.is_deleted else detail or pod.phase,
        "node": pod.node,
    }
