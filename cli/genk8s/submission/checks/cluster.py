"""Whether the namespace will take a job's objects, and has what its pods refer to."""

import re
from collections.abc import Iterable, Iterator, Sequence

from genk8s.cluster import client, labels
from genk8s.cluster.client import Cluster, KubeObject, RefusedError, Resource
from genk8s.cluster.lookup import workloads
from genk8s.cluster.queues import LOCAL_QUEUES
from genk8s.operate.diagnosis import OPENSHIFT_FIX
from genk8s.operate.job import Job
from genk8s.submission.checks.finding import Finding, Level
from genk8s.submission.earlier_jobs import Promise
from genk8s.submission.manifests import as_plain_job
from genk8s.submission.pods import JobPlan
from genk8s_trainers.secrets import FROM_SECRET
from genk8s_trainers.utils.formatting import some_of

_NAMESPACE = Resource("v1", "Namespace", "namespaces", namespaced=False)
_PRIORITY_CLASS = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses", namespaced=False)
_OPERATORS = {"pytorchjob": "the Kubeflow training operator (v1)", "trainjob": "Kubeflow Trainer (v2)"}
_OPENSHIFT_USERS = "openshift.io/sa.scc.uid-range"
_KEYS = {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}


def check_kind(cluster: Cluster, kind: str) -> Iterator[Finding]:
    resource = client.WORKLOADS[kind]
    if cluster.serves(resource):
        yield Finding("kind", Level.OK, f"The cluster knows {resource.kind}s.")
    else:
        fix = f"Use --kind job, which needs no operator, or have {_OPERATORS[kind]} installed."
        yield Finding("kind", Level.FAILED, f"The cluster has no {resource.kind} CRD. {fix}")


def check_permissions(cluster: Cluster, needs: Iterable[tuple[str, Resource]]) -> Iterator[Finding]:
    denied = [f"{verb} {resource.plural}" for verb, resource in needs if not cluster.allows(verb, resource)]
    if denied:
        listed = some_of(denied, 4)
        fix = "Check --namespace, or ask the administrator for the role genk8s-researcher."
        yield Finding("permissions", Level.FAILED, f"You may not {listed} in namespace {cluster.namespace}. {fix}")
    else:
        yield Finding("permissions", Level.OK, "You may submit, watch and cancel jobs.")


def check_is_new(cluster: Cluster, job: JobPlan, promises: Sequence[Promise] = ()) -> Iterator[Finding]:
    earlier = {promise.job for promise in promises}
    for other in map(Job, workloads(cluster)):
        remove = f"`genk8s cancel {other.name}`"
        if other.name == job.name:
            text = f"There is already a job {job.name}. Choose another --name, or {remove}, which keeps its run."
            yield Finding("name", Level.FAILED, text)
        elif job.spec and other.run == job.spec.out and not other.has_ended and other.name not in earlier:
            text = f"The job {other.name} is training {other.run}. Choose another --out, or {remove} first."
            yield Finding("run", Level.FAILED, text)


def check_references(cluster: Cluster, pod: KubeObject) -> Iterator[Finding]:
    """Check that the objects which the pod names exist. If one is missing, the pod would wait for ever."""
    spec = pod["spec"]
    sources = [source for container in spec["containers"] for source in container.get("envFrom", ())]
    secrets = [
        source["secretRef"] for source in sources if "secretRef" in source and source.get("prefix") != FROM_SECRET
    ]
    claims = filter(None, (volume.get("persistentVolumeClaim") for volume in spec.get("volumes", ())))
    wanted = [
        *((client.SECRET, secret["name"], "--secret") for secret in secrets if not secret.get("optional")),
        *((client.SECRET, secret["name"], "--pull-secret") for secret in spec.get("imagePullSecrets", ())),
        *((client.VOLUME_CLAIM, claim["claimName"], "--volume") for claim in claims),
        (client.SERVICE_ACCOUNT, spec.get("serviceAccountName"), "--service-account"),
        (_PRIORITY_CLASS, spec.get("priorityClassName"), "--priority"),
    ]
    for resource, name, flag in wanted:
        if name:
            yield _check_exists(cluster, resource, name, flag)


def check_queue(cluster: Cluster, queue: str) -> Iterator[Finding]:
    if not queue:
        return
    if resource := next(filter(cluster.serves, LOCAL_QUEUES), None):
        yield _check_exists(cluster, resource, queue, "--queue")
    else:
        text = f"Kueue is not installed, so nothing would admit a job to queue {queue}. Install it, or name no queue."
        yield Finding("queue", Level.FAILED, text)


def _check_exists(cluster: Cluster, resource: Resource, name: str, flag: str) -> Finding:
    check, described = flag.strip("-").replace("-", " "), f"{resource.kind} {name}"
    try:
        found = cluster.get(resource, name)
    except RefusedError:
        return Finding(check, Level.WARNING, f"You may not read the {described}, so it was not checked.")
    if found is None:
        where = f" in namespace {cluster.namespace}" if resource.namespaced else ""
        fix = f"Create it, or correct {flag} or the platform's values."
        return Finding(check, Level.FAILED, f"There is no {described}{where}. {fix}")
    if len(lacking := _KEYS - set(found.get("data") or ())) == 1:
        return Finding(check, Level.FAILED, f"The {described} holds half of a pair of keys. Add {lacking.pop()}.")
    return Finding(check, Level.OK, f"The {described} exists.")


def check_pod(cluster: Cluster, name: str, pod: KubeObject) -> Iterator[Finding]:
    """Validate the pod by creating a plain Job in dry-run mode.

    Kubeflow's CRDs check little of a pod template, and Pod Security would reject the pods only after submission.
    """
    try:
        warnings = cluster.try_out(as_plain_job(name, pod))
    except RefusedError as error:
        # Any other status is about the dry-run Job itself, such as a missing permission, and says nothing about the
        # pod.
        if error.status in (400, 422):
            yield Finding("pod", Level.FAILED, f"{error} Correct the flag or the --pod-patch that sets this.")
        return
    for warning in warnings:
        if f'PodSecurity "{_enforced_level(cluster)}:' in warning:
            fix = "Leave that out, or use a namespace that allows it."
            if "IPC_LOCK" in warning:
                command = f"kubectl label --overwrite namespace {cluster.namespace} {labels.POD_SECURITY}=privileged"
                fix = f"Leave out --ipc-lock or add --no-rdma, or have the administrator run `{command}`."
            yield Finding("pod", Level.FAILED, f"Namespace {cluster.namespace} refuses a pod that {warning}. {fix}")
        else:
            yield Finding("pod", Level.WARNING, f"The cluster warns of the pods: {warning}.")
    if not warnings:
        yield Finding("pod", Level.OK, "The namespace's policies accept the pods.")


def check_user(cluster: Cluster, pod: KubeObject) -> Iterator[Finding]:
    """OpenShift judges only pods, so the dry run of a Job says nothing of this. An account may have an exemption."""
    user = (pod["spec"].get("securityContext") or {}).get("runAsUser")
    ids = re.fullmatch(r"(\d+)/(\d+)", _metadata(cluster).get("annotations", {}).get(_OPENSHIFT_USERS, ""))
    if ids and user is not None and user not in range(int(ids[1]), int(ids[1]) + int(ids[2])):
        text = f"OpenShift refuses user {user} in this namespace, unless the pods' account is exempt. {OPENSHIFT_FIX}"
        yield Finding("user", Level.WARNING, text)


def _enforced_level(cluster: Cluster) -> str | None:
    level: str | None = _metadata(cluster).get("labels", {}).get(labels.POD_SECURITY)
    return level


def _metadata(cluster: Cluster) -> KubeObject:
    """The namespace's, or nothing if it may not be read."""
    try:
        namespace = cluster.get(_NAMESPACE, cluster.namespace)
    except RefusedError:
        return {}
    return namespace["metadata"] if namespace else {}
