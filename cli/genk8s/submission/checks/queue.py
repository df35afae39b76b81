"""Whether Kueue will admit a job, and leave its rendezvous and supervisor alone."""

import contextlib
import copy
from collections.abc import Iterator
from decimal import Decimal

from kubernetes.utils import parse_quantity

from genk8s.cluster import client, labels
from genk8s.cluster.client import Cluster, KubeObject, RefusedError
from genk8s.cluster.queues import LOCAL_QUEUES, cluster_queue_of, how_to_enable, quotas_of
from genk8s.operate.job import Job, suspending
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.manifests import as_plain_job, worker_template
from genk8s.submission.patch import apply_patch
from genk8s.submission.pods import JobPlan


def check_kueue(cluster: Cluster, job: JobPlan, objects: list[KubeObject]) -> Iterator[Finding]:
    if not any(map(cluster.serves, LOCAL_QUEUES)):
        return
    workload, pod, queue = Job(objects[0]), worker_template(objects), job.placement.queue
    yield from _check_unqueued_jobs(cluster, job, objects)
    if not queue:
        return
    # A TrainJob cannot be tried out before its runtime exists.
    if (
        workload.kind != "trainjob"
        and (tried := _preview(cluster, workload.manifest, queue))
        and not tried.is_suspended
    ):
        text = f"Kueue ignores a {workload.manifest['kind']} here, so it would never be admitted."
        yield Finding("queue", Level.FAILED, f"{text} {how_to_enable(workload.kind)}")
    least, most = workload.size_range
    if least < most and workload.kind != "job":
        text = f"Kueue admits a {workload.manifest['kind']} only with all {most} pods. With --kind job {least} will do."
        yield Finding("queue", Level.WARNING, text)
    with contextlib.suppress(RefusedError):
        if shared := cluster_queue_of(cluster, queue):
            yield from judge_quota(shared, pod["spec"], least if workload.kind == "job" else most)


def _check_unqueued_jobs(cluster: Cluster, job: JobPlan, objects: list[KubeObject]) -> Iterator[Finding]:
    tried = _preview(cluster, as_plain_job(job.name, worker_template(objects)), None)
    if tried is None or not tried.is_suspended:
        return
    has_helpers = any(manifest["metadata"]["labels"][labels.ROLE] != labels.WORKER for manifest in objects)
    if tried.queue and job.placement.after and not job.placement.queue:
        text = f"Kueue puts every job here into queue {tried.queue}, and would start this one at once."
        yield Finding("queue", Level.FAILED, f"{text} Add --queue {tried.queue}.")
    elif not tried.queue and (has_helpers or not job.spec or not job.placement.queue):
        yield Finding(
            "queue",
            Level.FAILED,
            "Kueue holds back Jobs that name no queue, as a job's rendezvous and supervisor do. Ask the administrator "
            "to turn off manageJobsWithoutQueueName, or to add a LocalQueue named default.",
        )


def _preview(cluster: Cluster, manifest: KubeObject, queue: str | None) -> Job | None:
    """Kueue's webhook suspends each new job that Kueue will manage, so a dry run of a running one tells if it does."""
    kind = next(kind for kind, resource in client.WORKLOADS.items() if resource.kind == manifest["kind"])
    trial = apply_patch(copy.deepcopy(manifest), suspending(kind, False))
    trial["metadata"] = {"generateName": "genk8s-trial-", "labels": {labels.QUEUE: queue} if queue else {}}
    # A refusal is about the pod or the permissions, which other checks explain.
    with contextlib.suppress(RefusedError):
        return Job(cluster.preview(trial))
    return None


def judge_quota(shared: KubeObject, spec: KubeObject, count: int) -> Iterator[Finding]:
    """Check that the ClusterQueue could admit `count` such pods if it were empty."""
    name, resources = shared["metadata"]["name"], spec["containers"][0].get("resources", {})
    may_borrow = bool(shared["spec"].get("cohortName") or shared["spec"].get("cohort"))
    for resource, amount in (resources.get("limits", {}) | resources.get("requests", {})).items():
        offered = [Decimal(parse_quantity(quota["nominalQuota"])) for quota in quotas_of(shared, resource)]
        if not offered:
            # Kueue's own configuration, which cannot be read from here, may tell it to overlook the resource.
            text = f"The ClusterQueue {name} has no quota of {resource}, so Kueue may never admit the job."
            fix = f"Ask the administrator to add some with `kubectl edit clusterqueue {name}`."
            yield Finding("queue", Level.WARNING, f"{text} {fix}")
        elif count * parse_quantity(amount) > max(offered) and not may_borrow:
            room = int(max(offered) // parse_quantity(amount))
            text = f"The ClusterQueue {name} has {resource} for {room} of the {count} pods needed. Ask for less."
            yield Finding("queue", Level.FAILED, text)
