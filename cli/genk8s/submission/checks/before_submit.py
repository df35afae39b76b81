"""All checks of one job, the cheapest and most basic first."""

from collections.abc import Iterator, Sequence

from genk8s.cluster import labels
from genk8s.cluster.client import Cluster, KubeObject, resource_of
from genk8s.submission.checks import cluster as namespace
from genk8s.submission.checks.finding import Finding
from genk8s.submission.checks.nodes import check_nodes
from genk8s.submission.checks.queue import check_kueue
from genk8s.submission.checks.store import check_run_and_data
from genk8s.submission.earlier_jobs import Promise
from genk8s.submission.manifests import worker_template
from genk8s.submission.pods import JobPlan


def examine_job(
    cluster: Cluster, job: JobPlan, objects: list[KubeObject], promises: Sequence[Promise] = ()
) -> Iterator[Finding]:
    """Yield the findings. The caller must stop at the first failure, as each check relies on those before it."""
    pod, least = worker_template(objects), int(objects[0]["metadata"]["annotations"][labels.NODES].partition(":")[0])
    yield from namespace.check_kind(cluster, job.placement.kind)
    resources = dict.fromkeys(map(resource_of, objects))
    yield from namespace.check_permissions(
        cluster, [(verb, resource) for verb in ("create", "patch", "delete") for resource in resources]
    )
    yield from examine_pod(cluster, job, pod, least)
    yield from check_kueue(cluster, job, objects)
    if job.spec:
        yield from check_run_and_data(job.spec, job.defaults, pod, promises)


def examine_pod(cluster: Cluster, job: JobPlan, pod: KubeObject, least: int, most: int = 1) -> Iterator[Finding]:
    """Check that the cluster would admit the worker pod, and could run at least `least` of them."""
    yield from namespace.check_pod(cluster, job.name, pod)
    yield from namespace.check_references(cluster, pod)
    yield from namespace.check_queue(cluster, job.placement.queue)
    yield from namespace.check_user(cluster, pod)
    could_use_rdma = job.could_use_rdma(job.spec.max_nodes if job.spec else max(least, most))
    yield from check_nodes(cluster, pod, least, job.defaults.autoscaling or bool(job.placement.queue), could_use_rdma)
