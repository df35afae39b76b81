"""A TorchX app as Kubernetes objects. `charts/genk8s-job` makes the same, and a test holds the two equal."""

import re
from typing import Any

import yaml
from torchx.specs import AppDef, Role

from genk8s.cluster import client, labels
from genk8s.cluster.client import KubeObject, Resource
from genk8s.submission.pods import JobPlan, rendezvous_pod, worker_pod
from genk8s.submission.supervision import has_supervisor, is_gated, supervisor_pod
from genk8s_trainers.errors import UserError

# The launcher decides when a run gives up, so these high limits only stop a job whose pods can never start.
_TRAINING_FAILURES = 100
_HELPER_FAILURES = 1000
_BATCH_FAILURES_A_POD = 3
_TERMINATED = 143


def render(job: JobPlan, app: AppDef) -> list[KubeObject]:
    """Return the job's objects. The workload comes first, followed by the objects that it needs."""
    workers, *others = app.roles
    if others and not (job.spec and [role.name for role in others] == [labels.RENDEZVOUS]):
        raise UserError(f"The genk8s scheduler runs apps of one role, and {app.name} has {len(app.roles)}.")
    build = {"pytorchjob": _pytorch_job, "job": _indexed_job, "trainjob": _train_job}[job.placement.kind]
    objects = build(job, workers)
    for server in others:
        objects += _rendezvous(job, server)
    if has_supervisor(job):
        supervisor = {"backoffLimit": _HELPER_FAILURES, "template": supervisor_pod(job, workers.image)}
        objects.append(_object(job, client.JOB, supervisor, labels.SUPERVISOR))
    if job.defaults.network_policy and job.spec:
        objects.append(_network_policy(job, workers))
    return objects


def _object(job: JobPlan, resource: Resource, spec: KubeObject, role: str = labels.WORKER) -> KubeObject:
    names = {labels.RENDEZVOUS: labels.rendezvous_name(job.name), labels.SUPERVISOR: labels.supervisor_name(job.name)}
    metadata: KubeObject = {"name": names.get(role, job.name)}
    if job.namespace:
        metadata["namespace"] = job.namespace
    metadata |= {"labels": job.labels(role), "annotations": {labels.JOB_ID: job.job_id}}
    return {"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "spec": spec}


def _workload(job: JobPlan, role: Role, spec: KubeObject) -> KubeObject:
    workload = _object(job, client.WORKLOADS[job.placement.kind], spec)
    annotations = workload["metadata"]["annotations"]
    annotations[labels.NODES] = f"{_least(role)}:{role.num_replicas}"
    if job.spec:
        annotations |= {labels.TASK: job.spec.task, labels.FAMILY: job.spec.family}
        if job.spec.has_launcher:
            annotations[labels.RUN] = job.spec.out
        elif job.spec.out != job.spec.source:
            annotations[labels.OUT] = job.spec.out
    if is_gated(job):
        annotations[labels.AFTER] = ",".join(job.placement.after)
    if queue := job.placement.queue:
        workload["metadata"]["labels"][labels.QUEUE] = labels.NO_QUEUE if is_gated(job) else queue
        if is_gated(job):
            annotations[labels.LATER_QUEUE] = queue
        if job.spec and job.placement.kind == "job" and _least(role) < role.num_replicas:
            # Kueue then admits as many pods as its quota allows, and expects only those to run.
            annotations |= {labels.QUEUE_LEAST: str(_least(role)), labels.QUEUE_RESIZES: "true"}
        if job.placement.priority:
            workload["metadata"]["labels"][labels.QUEUE_PRIORITY] = job.placement.priority
    return workload


def _starts_suspended(job: JobPlan) -> bool:
    return bool(job.placement.queue) or is_gated(job)


def _least(role: Role) -> int:
    return int(role.min_replicas or role.num_replicas)


def _pytorch_job(job: JobPlan, role: Role) -> list[KubeObject]:
    from kubeflow import training as models
    from kubernetes.client import ApiClient

    elastic = None
    if job.spec and role.num_replicas > 1:
        elastic = models.KubeflowOrgV1ElasticPolicy(
            min_replicas=_least(role),
            max_replicas=role.num_replicas,
            rdzv_host=labels.rendezvous_name(job.name),
            rdzv_port=labels.RENDEZVOUS_PORT,
        )
    # There is no Master replica, because any pod may die. The ExitCode policy replaces a pod that exits with 128 or
    # more, and fails the job on a lower code.
    pod = worker_pod(job, role)
    # The operator sets this itself, and raises a Warning event for each pod whose template has it.
    pod["spec"].pop("restartPolicy", None)
    workers = models.KubeflowOrgV1ReplicaSpec(replicas=role.num_replicas, restart_policy="ExitCode", template=pod)
    spec = models.KubeflowOrgV1PyTorchJobSpec(
        nproc_per_node=str(_procs(job, role)),
        elastic_policy=elastic,
        run_policy=models.KubeflowOrgV1RunPolicy(
            clean_pod_policy="Running",
            suspend=_starts_suspended(job),
            scheduling_policy=models.KubeflowOrgV1SchedulingPolicy(min_available=_least(role)),
        ),
        pytorch_replica_specs={"Worker": workers},
    )
    return [_workload(job, role, ApiClient().sanitize_for_serialization(spec))]


def _procs(job: JobPlan, role: Role) -> int:
    return job.spec.procs if job.spec else max(role.resource.gpu, 1)


def _indexed_job(job: JobPlan, role: Role) -> list[KubeObject]:
    size = {"completions": role.num_replicas, "parallelism": role.num_replicas, "suspend": _starts_suspended(job)}
    objects = [_workload(job, role, size | _job_spec(job, role))]
    if not job.spec:
        # A headless Service gives the first pod a DNS name, by which the others find it.
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": job.labels(labels.WORKER)}
        objects.append(_object(job, client.SERVICE, service))
    return objects


def _failures_allowed(job: JobPlan, role: Role) -> int:
    if not job.spec:
        return int(role.max_retries)
    return _TRAINING_FAILURES if job.spec.has_launcher else _BATCH_FAILURES_A_POD * job.spec.max_nodes


def _job_spec(job: JobPlan, role: Role) -> KubeObject:
    def on_exit(action: str, code: int) -> KubeObject:
        container = labels.WORKER_CONTAINER[job.placement.kind]
        return {"action": action, "onExitCodes": {"containerName": container, "operator": "In", "values": [code]}}

    evicted = {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}
    rules = [evicted, on_exit("FailJob", UserError.exit_code), on_exit("Ignore", _TERMINATED)]
    spec = {
        "completionMode": "Indexed",
        "backoffLimit": _failures_allowed(job, role),
        # With this, the pause before a replacement grows only with the losses of its own index, not with all the job's.
        "backoffLimitPerIndex": _failures_allowed(job, role),
        "podFailurePolicy": {"rules": rules},
    }
    if job.spec and job.spec.is_sweep:
        # The other pods leave early, as soon as the sweep can do without them.
        spec["successPolicy"] = {"rules": [{"succeededIndexes": "0"}]}
    elif job.spec and _least(role) < role.num_replicas:
        # One success ends an elastic job: a pod succeeds only when all the work is done, and others may still be
        # pending.
        spec["successPolicy"] = {"rules": [{"succeededCount": 1}]}
    return spec | {"template": worker_pod(job, role)}


def _train_job(job: JobPlan, role: Role) -> list[KubeObject]:
    """Ports and failure policies can only be set in a TrainingRuntime, so each TrainJob gets its own."""
    trainer = {"metadata": {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}}
    nodes = {"name": "node", "replicas": 1, "template": trainer | {"spec": _job_spec(job, role)}}
    runtime = {
        "mlPolicy": {"numNodes": role.num_replicas, "torch": {}},
        "template": {"spec": {"replicatedJobs": [nodes]}},
    }
    spec = {
        "runtimeRef": {"name": job.name, "kind": client.TRAINING_RUNTIME.kind},
        "suspend": _starts_suspended(job),
        "trainer": {"numNodes": role.num_replicas, "numProcPerNode": _procs(job, role)},
    }
    return [_workload(job, role, spec), _object(job, client.TRAINING_RUNTIME, runtime)]


def _rendezvous(job: JobPlan, role: Role) -> list[KubeObject]:
    server = {"backoffLimit": _HELPER_FAILURES, "suspend": is_gated(job), "template": rendezvous_pod(job, role)}
    service = {
        "clusterIP": "None",
        "selector": job.labels(labels.RENDEZVOUS),
        "ports": [{"name": labels.RENDEZVOUS, "port": labels.RENDEZVOUS_PORT}],
    }
    return [
        _object(job, client.JOB, server, labels.RENDEZVOUS),
        _object(job, client.SERVICE, service, labels.RENDEZVOUS),
    ]


def _network_policy(job: JobPlan, workers: Role) -> KubeObject:
    """Admit only the job's own pods, because neither the rendezvous server nor the ranks authenticate their peers."""
    own_pods = {"podSelector": {"matchLabels": {labels.JOB: job.name}}}
    ingress: list[KubeObject] = [{"from": [own_pods]}]
    if labels.METRICS_PORT_NAME in workers.port_map:
        ingress.append({"ports": [{"port": labels.METRICS_PORT_NAME, "protocol": "TCP"}]})
    return _object(job, client.NETWORK_POLICY, own_pods | {"policyTypes": ["Ingress"], "ingress": ingress})


def worker_template(objects: list[KubeObject]) -> KubeObject:
    """The workers' pod template among rendered objects."""
    spec = objects[0]["spec"]
    if objects[0]["kind"] == client.TRAIN_JOB.kind:
        spec = objects[1]["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    template: KubeObject = spec.get("pytorchReplicaSpecs", {}).get("Worker", spec)["template"]
    return template


def as_plain_job(name: str, pod: KubeObject) -> KubeObject:
    """A Job with this pod template, for a dry run."""
    template = pod | {"spec": {"restartPolicy": "Never"} | pod["spec"]}
    job = {"apiVersion": client.JOB.api_version, "kind": client.JOB.kind, "metadata": {"generateName": f"{name}-"}}
    return job | {"spec": {"template": template}}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes reads 1e-4, 089 and y as numbers or truth values, although PyYAML does not.
        unsafe = re.match(r"[-+]?[.\d]|[yYnN]$", text) or not text.isprintable()
        return self.represent_scalar("tag:yaml.org,2002:str", text, '"' if unsafe else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(objects: list[KubeObject]) -> str:
    """In an order that `kubectl apply` can follow: Trainer's webhook refuses a TrainJob before its runtime."""
    ordered = sorted(objects, key=lambda manifest: manifest["kind"] != client.TRAINING_RUNTIME.kind)
    return yaml.dump_all(ordered, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**20)
