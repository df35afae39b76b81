"""Resizing, suspending, resuming and cancelling. Each can be interrupted, and finished by running it again."""

import contextlib
import time
from collections.abc import Callable

from genk8s.cluster import labels
from genk8s.cluster.client import JOB_PARTS, WORKLOADS, Cluster, KubeObject, RefusedError, Resource, resource_of
from genk8s.cluster.releases import forget_release
from genk8s.operate import chain
from genk8s.operate.job import Job, Pod, annotating, find_pods, get_job, no_such_job
from genk8s.operate.job_snapshot import find_admissions, glance
from genk8s.operate.watching import poll
from genk8s.terminal.run_summary import note
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.sweeps.space import MAX_TRIALS
from genk8s_trainers.utils.formatting import counted, duration, some_of

_POLL_SECONDS = 0.5
_SPARE_SECONDS = 60
_SUBMIT_AGAIN = "`genk8s cancel` it and submit it again under its name; the run goes on from where it was."


def scale(cluster: Cluster, job: Job, size: int) -> None:
    _check_is_live(cluster, job)
    least, most = (1, MAX_TRIALS) if job.is_sweep else job.size_range
    if size == job.size:
        return
    if not job.run:
        raise UserError(f"{job.name} does not train, and its work is shared out for {counted(job.size, 'pod')}.")
    if job.kind == "trainjob":
        raise UserError(f"Kubeflow Trainer cannot resize a TrainJob. For another --nodes or --kind, {_SUBMIT_AGAIN}")
    if job.queue and not job.is_suspended:
        raise UserError(
            f"Queue {job.queue} holds quota for {counted(job.size, 'node')}, and cannot resize a job that runs. "
            "`genk8s suspend` it, scale it, and `genk8s resume` it."
        )
    if not least <= size <= most:
        allowed = f"{least} to {most} nodes" if least < most else f"exactly {counted(most, 'node')}"
        hint = "`genk8s suspend` frees all of them." if size == 0 else f"For another --nodes MIN:MAX, {_SUBMIT_AGAIN}"
        raise UserError(f"{job.name} was submitted for {allowed}, so it cannot have {size}. {hint}")
    cluster.patch(WORKLOADS[job.kind], job.name, job.size_patch(size))


def suspend(cluster: Cluster, job: Job) -> None:
    """Suspend the job, and return once its workers have saved and exited."""
    _check_is_live(cluster, job)
    if not chain.hold(cluster, job, True):
        _hold(cluster, job, True)
        _await_workers(cluster, job.name)
        _hold_helpers(cluster, job, True)


def resume(cluster: Cluster, job: Job) -> None:
    _check_is_live(cluster, job)
    if not chain.hold(cluster, job, False):
        _hold_helpers(cluster, job, False)
        _hold(cluster, job, False)


def cancel(cluster: Cluster, name: str) -> Job | None:
    """Remove the job and wait until all its objects are gone. Return None if an earlier cancel removed the workload."""
    job = get_job(cluster, name)
    if job is None and not (labels.is_job_name(name) and _parts(cluster, name)):
        raise no_such_job(cluster, name)
    if job:
        chain.tell_followers(cluster, job)
        # Foreground deletion keeps the workload until its pods have saved, so no new job can take the name meanwhile.
        cluster.delete(WORKLOADS[job.kind], name, "Foreground")
    _await_workers(cluster, name)
    # This second deletion of the workload also ends its wait for a lost pod. A TrainJob goes before its runtime.
    for part in _parts(cluster, name):
        cluster.delete(resource_of(part), part["metadata"]["name"])
    forget_release(cluster, name)

    def remains() -> list[str]:
        pods = find_pods(cluster, name)
        for pod in (pod for pod in pods if pod.is_lost):
            # An older role may not delete pods. The pod then stays until its node is dealt with.
            with contextlib.suppress(RefusedError):
                cluster.force_delete(pod.name)
        left = [*_parts(cluster, name), *(pod.manifest for pod in pods if not pod.is_lost)]
        return [f"{item['kind']} {item['metadata']['name']}" for item in left]

    _await_none(remains, _SPARE_SECONDS)
    return job


def _check_is_live(cluster: Cluster, job: Job) -> None:
    if job.is_deleted:
        raise UserError(f"{job.name} is being cancelled. Once it is gone, submit it again to go on.")
    if (now := glance(cluster, job)).has_ended:
        raise UserError(f"{job.name} has {'finished' if now.has_succeeded else 'failed'}. To go on, {_SUBMIT_AGAIN}")


def _hold(cluster: Cluster, job: Job, is_held: bool) -> None:
    if not job.queue:
        cluster.patch(
            WORKLOADS[job.kind], job.name, job.suspension_patch(is_held) | annotating({labels.RETRY_AT: None})
        )
        return
    # Kueue owns the job's own `suspend`, and would undo a change.
    try:
        admission = find_admissions(cluster).get(job.uid)
        if admission is None:
            raise UserError(f"Kueue has not taken {job.name} into queue {job.queue} yet. See `genk8s status`.")
        workloads = Resource(admission.manifest["apiVersion"], "Workload", "workloads")
        cluster.patch(workloads, admission.name, {"spec": {"active": not is_held}})
    except RefusedError as error:
        raise UserError(f"A job in a queue is suspended through its Kueue Workload.\n{error}") from None


def _hold_helpers(cluster: Cluster, job: Job, is_held: bool) -> None:
    for role in (labels.RENDEZVOUS, labels.SUPERVISOR):
        chain.hold_helper(cluster, job, role, is_held)


def _parts(cluster: Cluster, name: str) -> list[KubeObject]:
    parts = []
    for resource in JOB_PARTS:
        try:
            parts += cluster.find(resource, labels.selector(name))
        except RefusedError as error:
            # A role may leave out the kinds that a site does not use.
            if error.status != 403:
                raise
    return parts


def _await_workers(cluster: Cluster, name: str) -> None:
    def awaited() -> list[Pod]:
        return [pod for pod in find_pods(cluster, name, labels.WORKER) if not (pod.has_ended or pod.is_lost)]

    if pods := awaited():
        grace = max(pod.manifest["spec"]["terminationGracePeriodSeconds"] for pod in pods)
        note(f"Waiting for {counted(len(pods), 'pod')} to save and leave, for up to {duration(grace)}.")
        _await_none(lambda: [f"Pod {pod.name}" for pod in awaited()], grace + _SPARE_SECONDS)
    for pod in (pod for pod in find_pods(cluster, name, labels.WORKER) if pod.is_lost):
        note(f"Node {pod.node} does not answer, so pod {pod.name} was not waited for.")


def _await_none(find: Callable[[], list[str]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for left in poll(find, _POLL_SECONDS):
        if not left:
            return
        if time.monotonic() > deadline:
            raise Genk8sError(
                f"{some_of(left, 1)} did not go within {duration(seconds)}. Its node or its operator may be down; "
                "run this again when it is back."
            )
