"""A job that waits for others. Its workload is suspended and in no queue, and its annotations hold all its state.

The supervisor and the client both change that state, so each change is made to the version that was read.
"""

import contextlib
from collections.abc import Callable

from genk8s.cluster import labels
from genk8s.cluster.client import JOB, TRAINING_RUNTIME, Cluster, KubeObject, RefusedError
from genk8s.cluster.lookup import workloads
from genk8s.cluster.queues import flavor_tolerations
from genk8s.operate.job import Job, annotating, change_job, get_job
from genk8s.operate.job_snapshot import glance
from genk8s.operate.progress import JobProgress
from genk8s.operate.status import judge

_CONFLICT = 409
_MOST_TRIES = 5


def find_earlier(cluster: Cluster, entry: str) -> Job | None:
    """The job that an entry of `Job.after` names. Another job that has taken its name since is not that job."""
    name, _, job_id = entry.partition("/")
    job = get_job(cluster, name)
    return job if job and job_id in ("", job.id) else None


def review(cluster: Cluster, job: Job) -> bool:
    """Strike off the earlier jobs that have finished, or fail this one if one of them never will. True if changed."""
    left = []
    for entry in job.after:
        name, _, job_id = entry.partition("/")
        earlier = find_earlier(cluster, entry)
        snapshot = glance(cluster, earlier) if earlier else None
        if snapshot and snapshot.has_succeeded:
            continue
        if snapshot is None or snapshot.job.is_deleted:
            failure = f"It never started, because the job {name} "
            failure += "was cancelled." if snapshot or job_id else "was cancelled or does not exist."
        elif snapshot.has_ended:
            # All the way down a chain, the reason is that of the job which failed first.
            own = f"It never started, because the job {name} failed. {judge(snapshot, JobProgress())[1]}"
            failure = snapshot.job.annotations.get(labels.FAILURE, own)
        else:
            left.append(f"{name}/{snapshot.job.id}")
            continue
        change_job(cluster, job, annotating({labels.FAILURE: failure}))
        return True
    if left != job.after:
        change_job(cluster, job, annotating({labels.AFTER: ",".join(left)}))
    return left != job.after


def start(cluster: Cluster, job: Job) -> None:
    """Let the workload make its pods, or hand it to its queue."""
    hold_helper(cluster, job, labels.RENDEZVOUS, False)
    patch = annotating({labels.AFTER: None, labels.LATER_QUEUE: None})
    if job.queue:
        patch["metadata"]["labels"] = {labels.QUEUE: job.queue}
        patch |= _keeping_tolerations(cluster, job, job.queue) if job.kind == "trainjob" else {}
    else:
        patch |= job.suspension_patch(False)
    change_job(cluster, job, patch)


def _keeping_tolerations(cluster: Cluster, job: Job, queue: str) -> KubeObject:
    """Kueue's runtime patch replaces a TrainJob's tolerations with the flavor's. A later patch puts both there.

    It cannot be part of the manifest, since Kueue appends its own when the TrainJob is created.
    """
    added = []
    # Without the right to read flavors the job starts as it is, and `status` explains pods that find no node.
    with contextlib.suppress(RefusedError):
        added = flavor_tolerations(cluster, queue)
    if not added or not (runtime := cluster.get(TRAINING_RUNTIME, job.name)):
        return {}
    (nodes,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    tolerations = list(nodes["template"]["spec"]["template"]["spec"].get("tolerations", ()))
    for toleration in added:
        tolerations += [toleration] * (toleration not in tolerations)
    change = {"name": nodes["name"], "template": {"spec": {"template": {"spec": {"tolerations": tolerations}}}}}
    own = {
        "manager": "genk8s.io/supervisor",
        "trainingRuntimeSpec": {"template": {"spec": {"replicatedJobs": [change]}}},
    }
    return {"spec": {"runtimePatches": [*job.manifest["spec"].get("runtimePatches", ()), own]}}


def hold(cluster: Cluster, job: Job, is_held: bool) -> bool:
    """Keep the supervisor from starting the job, or let it again. False if it has started the job already."""
    patch = annotating({labels.HELD: "true" if is_held else None})
    return _while_gated(cluster, job, lambda current: change_job(cluster, current, patch))


def hold_helper(cluster: Cluster, job: Job, role: str, is_held: bool) -> None:
    for helper in cluster.find(JOB, labels.selector(job.name, role)):
        cluster.patch(JOB, helper["metadata"]["name"], {"spec": {"suspend": is_held}})


def tell_followers(cluster: Cluster, job: Job) -> None:
    """Call it before removing a job. A supervisor that has yet to see how it ended would take it for cancelled."""
    for follower in map(Job, workloads(cluster)):
        if job.name in follower.awaited_names and not follower.has_ended:
            _while_gated(cluster, follower, lambda current: review(cluster, current))


def _while_gated(cluster: Cluster, job: Job, change: Callable[[Job], object]) -> bool:
    current: Job | None = job
    for tries in range(1, _MOST_TRIES + 1):
        if current is None or not current.is_gated:
            break
        try:
            change(current)
        except RefusedError as error:
            if error.status != _CONFLICT or tries == _MOST_TRIES:
                raise
            current = find_earlier(cluster, f"{job.name}/{job.id}")
        else:
            return True
    return False
