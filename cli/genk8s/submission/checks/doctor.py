"""`genk8s doctor`: run the checks of `submit` on a namespace and its defaults, with a stand-in job."""

import shutil
from collections.abc import Iterator

from torchx.specs import AppDef, Resource, Role

from genk8s.cluster import client
from genk8s.cluster.client import Cluster, RefusedError
from genk8s.submission.checks import cluster as namespace
from genk8s.submission.checks.before_submit import examine_pod
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.checks.queue import check_kueue
from genk8s.submission.checks.store import check_bucket
from genk8s.submission.defaults import INSTALL_HINT, Defaults, fitted_to_queue
from genk8s.submission.manifests import render, worker_template
from genk8s.submission.placement import Placement
from genk8s.submission.pods import JobPlan
from genk8s_trainers import __version__
from genk8s_trainers.errors import Genk8sError


def examine_cluster(name: str | None, context: str | None, kind: str | None, gpus: int) -> Iterator[Finding]:
    placement = Placement.from_options({"kind": kind})
    try:
        cluster = Cluster(name, context)
        cluster.serves(client.JOB)
        yield Finding("cluster", Level.OK, f"{cluster.api.configuration.host}, namespace {cluster.namespace}.")
        yield from _examine_namespace(cluster, placement, gpus)
    except Genk8sError as error:
        yield Finding("cluster", Level.FAILED, str(error))


def _examine_namespace(cluster: Cluster, placement: Placement, gpus: int) -> Iterator[Finding]:
    try:
        published = Defaults.read(cluster)
        problem = f"Namespace {cluster.namespace} has no platform. Check --namespace, or {INSTALL_HINT}."
    except RefusedError as error:
        published, problem = None, str(error)
    yield _check_platform(published) if published else Finding("platform", Level.FAILED, problem)

    defaults = published or Defaults()
    placement = placement.completed(defaults)
    yield from namespace.check_kind(cluster, placement.kind)
    parts = [client.WORKLOADS[placement.kind], client.JOB, client.SERVICE]
    parts += [client.NETWORK_POLICY] * defaults.network_policy
    parts += [client.TRAINING_RUNTIME] * (placement.kind == "trainjob")
    needs = [(verb, part) for verb in ("create", "list", "patch", "delete") for part in dict.fromkeys(parts)]
    yield from namespace.check_permissions(cluster, [*needs, ("list", client.POD), ("list", client.EVENT)])

    defaults = fitted_to_queue(cluster, defaults, placement.queue)
    job = JobPlan("doctor", "", cluster.namespace, None, placement, defaults)
    # A job of two nodes gets the platform's RDMA devices.
    role = Role("worker", "image", entrypoint="python", num_replicas=2, resource=Resource(-1, gpus, -1))
    objects = render(job, AppDef(job.name, [role]))
    yield from examine_pod(cluster, job, worker_template(objects), 1, most=2)
    yield from check_kueue(cluster, job, objects)
    if published and not defaults.supervisor_account:
        text = "Jobs get no supervisor, so --after is refused and a job below MIN keeps its GPUs."
        yield Finding("supervisor", Level.WARNING, f"{text} Run `helm upgrade` with supervisor.enabled=true.")
    if defaults.bucket:
        yield from check_bucket(defaults)
    if not shutil.which("helm"):
        yield Finding("helm", Level.WARNING, "helm is not on the PATH. Install it if you want `submit --via helm`.")


def _check_platform(defaults: Defaults) -> Finding:
    values = {"bucket": defaults.bucket, "image.registry": defaults.image_registry}
    if unset := [name for name, value in values.items() if not value]:
        text = f"It has no {' and no '.join(unset)}, which a bare `submit` needs. Set that with `helm upgrade`."
        return Finding("platform", Level.FAILED, text)
    text = f"Runs go to {defaults.bucket}/runs, and images are {defaults.image('FAMILY')}."
    if defaults.image_tag[:1].isdigit() and defaults.image_tag.count(".") == 2 and defaults.image_tag != __version__:
        return Finding("platform", Level.WARNING, f"{text} This genk8s is {__version__}; install the same version.")
    return Finding("platform", Level.OK, text)
