"""Which jobs get a supervisor, and its pod. `charts/genk8s-job/templates/_supervisor.tpl` makes the same."""

import dataclasses

from torchx.specs import Resource, Role

from genk8s.cluster import labels
from genk8s.cluster.client import KubeObject
from genk8s.submission.pods import JobPlan, rendezvous_pod
from genk8s_trainers.errors import UserError

PATIENCE_SECONDS = 1800


def is_gated(job: JobPlan) -> bool:
    """Whether its supervisor starts it. For a TrainJob in a queue that is the moment to secure its tolerations."""
    placement = job.placement
    is_queued_trainjob = bool(placement.queue and job.spec) and placement.kind == "trainjob"
    return bool(placement.after) or (is_queued_trainjob and bool(job.defaults.supervisor_account))


def patience(job: JobPlan) -> int:
    """The seconds for which it may hold nodes without enough to train, or 0. In a queue Kueue sees to that."""
    spec, given = job.spec, job.placement.patience
    if not (spec and spec.trains and spec.min_nodes > 1) or job.placement.queue:
        return 0
    if given is None:
        return PATIENCE_SECONDS if spec.gpus and job.defaults.supervisor_account else 0
    return given


def has_supervisor(job: JobPlan) -> bool:
    if is_gated(job) or patience(job):
        return True
    is_elastic = job.spec is not None and job.spec.trains and job.spec.min_nodes < job.spec.max_nodes
    return is_elastic and bool(job.placement.queue and job.defaults.supervisor_account)


def supervisor_pod(job: JobPlan, image: str) -> KubeObject:
    """It is placed as the rendezvous is. It has an API token, and so gets none of the job's Secrets and volumes."""
    if job.spec is None:
        raise UserError("Only genk8s's own components can wait for another job. Leave out after.")
    if not (account := job.defaults.supervisor_account):
        flag = "--after" if job.placement.after else "--patience"
        raise UserError(
            f"{flag} needs the platform's supervisor account, which namespace {job.namespace} lacks. "
            "Ask the administrator to upgrade charts/genk8s, with supervisor.enabled=true."
        )
    arguments = ["-m", "genk8s.operate.supervisor", job.name, "--job-id", job.job_id, "--patience", str(patience(job))]
    amounts = Resource(-1, 0, -1, {"cpu": "50m", "memory": "256Mi"})
    role = Role(labels.SUPERVISOR, image, entrypoint="python", args=arguments, resource=amounts)
    bare = dataclasses.replace(
        job,
        placement=dataclasses.replace(job.placement, secrets=[], service_account=account),
        defaults=dataclasses.replace(job.defaults, secret=""),
    )
    pod = rendezvous_pod(bare, role)
    pod["metadata"]["labels"] |= job.labels(labels.SUPERVISOR)
    pod["spec"]["automountServiceAccountToken"] = True
    pod["spec"]["containers"][0]["name"] = labels.SUPERVISOR
    return pod
