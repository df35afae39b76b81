"""A TorchX role as a pod template. `charts/genk8s-job/templates/_pods.tpl` makes the same."""

import dataclasses
import math
import posixpath
import re
from pathlib import PurePosixPath
from typing import Any

from torchx.specs import Role, VolumeMount, macros

from genk8s.cluster import labels
from genk8s.cluster.client import KubeObject
from genk8s.submission.defaults import ENDPOINT_VARIABLES, Defaults
from genk8s.submission.job_spec import GRACE_SECONDS, OWN_MOUNTS, JobSpec
from genk8s.submission.patch import OWN_CONTAINER, apply_patch
from genk8s.submission.placement import Placement
from genk8s_trainers.config.merge import parse_overrides
from genk8s_trainers.errors import UserError
from genk8s_trainers.secrets import FROM_SECRET
from genk8s_trainers.store import is_remote
from genk8s_trainers.utils.cache_dir import CACHE_VARIABLE, DISK_VARIABLE, GIB_BESIDE_SHARDS

SPOT_NODES = {
    "cloud.google.com/gke-spot": "true",
    "eks.amazonaws.com/capacityType": "SPOT",
    "karpenter.sh/capacity-type": "spot",
    "kubernetes.azure.com/scalesetpriority": "spot",
}
"""How each cloud labels its spot nodes. Where they are tainted, it is under the same key."""

DISK = "ephemeral-storage"

_USER = 1000
# Istio's sidecar would keep a pod running after our container has ended, and stand between the ranks.
_NO_SIDECAR = {"sidecar.istio.io/inject": "false"}
_GPU_RESOURCE = re.compile(r"^nvidia\.com/|gpu")
_LOST_NODE_SECONDS = 30
_STAND_IN_FOR_INDEX = "\0"


@dataclasses.dataclass(frozen=True)
class JobPlan:
    """Everything that a job's objects are made from, apart from the TorchX roles."""

    name: str
    job_id: str
    namespace: str | None
    spec: JobSpec | None
    """None for an app that another component made."""
    placement: Placement
    defaults: Defaults

    def labels(self, role: str) -> dict[str, str]:
        return {labels.JOB: self.name, labels.ROLE: role}

    def could_use_rdma(self, nodes: int) -> bool:
        """Whether its pods train together, and so would sum gradients over RDMA if they had GPUs."""
        return nodes > 1 and (self.spec is None or self.spec.trains) and not self.placement.no_rdma


def worker_pod(job: JobPlan, role: Role) -> KubeObject:
    placement, defaults = job.placement, job.defaults
    pod = _pod(job, role, labels.WORKER, OWN_CONTAINER)
    spec, container = pod["spec"], pod["spec"]["containers"][0]

    rdma = defaults.rdma_resources if role.resource.gpu > 0 and job.could_use_rdma(role.num_replicas) else {}
    devices = rdma | {name: str(count) for name, count in role.resource.devices.items()} | placement.resources
    if disk := devices.get(DISK) or (defaults.request_disk and _disk(job, role)):
        container["resources"]["requests"][DISK] = disk
    tolerations = [*defaults.tolerations, *placement.tolerations]
    if role.resource.gpu > 0:
        devices[labels.GPU] = str(role.resource.gpu)
        tolerations.append({"key": labels.GPU, "operator": "Exists", "effect": "NoSchedule"})
    if placement.spot:
        tolerations += [{"key": key, "operator": "Exists", "effect": "NoSchedule"} for key in SPOT_NODES]
    if devices:
        container["resources"]["limits"] = container["resources"].get("limits", {}) | devices
    if placement.ipc_lock or (rdma and defaults.rdma_ipc_lock):
        container["securityContext"]["capabilities"]["add"] = ["IPC_LOCK"]
    if placement.priority and not placement.queue:
        spec["priorityClassName"] = placement.priority
    if defaults.scrape_annotations and (port := role.port_map.get(labels.METRICS_PORT_NAME)):
        pod["metadata"]["annotations"] = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}
    if not job.spec and placement.kind == "job":
        spec["subdomain"] = job.name
    spec["restartPolicy"] = "Never"
    spec["terminationGracePeriodSeconds"] = job.spec.grace if job.spec else GRACE_SECONDS
    _place(spec, defaults.node_selector | placement.node_selector, tolerations)

    pod = apply_patch(pod, placement.pod_patch)
    # A patch must not change these: genk8s finds the pods by their labels, and the operator finds the container by
    # name.
    pod["metadata"]["labels"] = (pod["metadata"].get("labels") or {}) | job.labels(labels.WORKER)
    pod["spec"]["containers"][0]["name"] = labels.WORKER_CONTAINER[placement.kind]
    _complete_environment(pod, defaults)
    if job.spec and not is_remote(out := job.spec.out):
        mount = mount_of(pod, out)
        if mount is None or mount.get("readOnly"):
            raise UserError(f"A run at {out} would be lost with its pod. Use an s3:// URL, or a writable --volume.")
    return pod


def mount_of(pod: KubeObject, location: str) -> KubeObject | None:
    """Return the mount that holds a path, or None if it is on none or in scratch space that ends with the pod."""
    path = PurePosixPath(posixpath.normpath(location))
    mounts = pod["spec"]["containers"][0].get("volumeMounts", ())
    holders = [mount for mount in mounts if path.is_relative_to(mount.get("mountPath", "-"))]
    nearest = max(holders, key=lambda mount: len(mount["mountPath"]), default=None)
    return nearest if nearest and nearest["name"] not in OWN_MOUNTS else None


def rendezvous_pod(job: JobPlan, role: Role) -> KubeObject:
    pod = _pod(job, role, labels.RENDEZVOUS, labels.RENDEZVOUS)
    pod["metadata"]["annotations"] = {
        "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
        "karpenter.sh/do-not-disrupt": "true",
    }
    not_spot = [{"key": key, "operator": "NotIn", "values": [value]} for key, value in SPOT_NODES.items()]
    preference = {"weight": 100, "preference": {"matchExpressions": not_spot}}
    pod["spec"]["affinity"] = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}}
    pod["spec"]["restartPolicy"] = "OnFailure"
    if job.defaults.request_disk:
        pod["spec"]["containers"][0]["resources"]["requests"][DISK] = "256Mi"
    _complete_environment(pod, job.defaults)
    _place(pod["spec"], job.defaults.rendezvous_node_selector, job.defaults.rendezvous_tolerations)
    return pod


def _pod(job: JobPlan, role: Role, role_label: str, container_name: str) -> KubeObject:
    """What all our pods share. It meets the `restricted` Pod Security level."""
    role = macros.Values("", job.name, _STAND_IN_FOR_INDEX, "MASTER_ADDR").apply(role)
    volumes, mounts = _volumes(role)
    secrets = _distinct([job.defaults.secret, *job.placement.secrets])
    container = {
        "name": container_name,
        "image": role.image,
        "command": [_escape(role.entrypoint)],
        "args": [_escape(argument) for argument in role.args],
        "env": _environment(job, role),
        "envFrom": [
            {"secretRef": {"name": name}} | named for name in secrets for named in ({}, {"prefix": FROM_SECRET})
        ],
        "ports": [{"name": name, "containerPort": port} for name, port in role.port_map.items()],
        "resources": _resources(role),
        "volumeMounts": mounts,
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pull_secrets = _distinct([*job.defaults.pull_secrets, *job.placement.pull_secrets])
    # OpenShift chooses the ids from the namespace's range, and refuses any others.
    ids = {} if job.defaults.openshift else dict.fromkeys(("runAsUser", "runAsGroup", "fsGroup"), _USER)
    spec = {
        "containers": [_without_empty(container)],
        "volumes": volumes,
        "serviceAccountName": job.placement.service_account,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        # As the first process, Python would ignore a SIGTERM that comes while it starts, and outstay the grace period.
        "shareProcessNamespace": True,
        "imagePullSecrets": [{"name": name} for name in pull_secrets],
        "securityContext": {
            "runAsNonRoot": True,
            **ids,
            # Otherwise each start would walk a whole volume of data.
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    return {"metadata": {"labels": _NO_SIDECAR | job.labels(role_label)}, "spec": _without_empty(spec)}


def _environment(job: JobPlan, role: Role) -> list[KubeObject]:
    fields, variables = {"GENK8S_ADDRESS": "status.podIP", "GENK8S_NODE": "spec.nodeName"}, job.defaults.environment()
    if not job.spec:
        kind = job.placement.kind
        fields["GENK8S_INDEX"] = f"metadata.labels['{labels.INDEX_LABEL[kind]}']"
        first_pod = {"pytorchjob": "{0}-worker-0", "job": "{0}-0.{0}", "trainjob": "{0}-node-0-0.{0}"}[kind]
        variables["MASTER_ADDR"] = first_pod.format(job.name)
    variables |= role.env
    from_pod = [{"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}} for name, path in fields.items()]
    for name, resource in (("GENK8S_CORES", "cpu"), (DISK_VARIABLE, DISK)):
        from_pod.append({"name": name, "valueFrom": {"resourceFieldRef": {"resource": f"requests.{resource}"}}})
    given = [{"name": name, "value": _escape(variables[name])} for name in sorted(variables)]
    return [*(entry for entry in from_pod if entry["name"] not in variables), *given]


def _complete_environment(pod: KubeObject, defaults: Defaults) -> None:
    """Add the variables that depend on what a flag or the patch has set."""
    container = pod["spec"]["containers"][0]
    env, limits = container.get("env") or [], (container.get("resources") or {}).get("limits") or {}
    given = {entry.get("name") for entry in env}
    if defaults.endpoint and given.isdisjoint(ENDPOINT_VARIABLES):
        env = [*env, {"name": ENDPOINT_VARIABLES[0], "value": _escape(defaults.endpoint)}]
    # CUDA's images ask for all of the node's GPUs, and get them where NVIDIA's runtime is the default one.
    if "NVIDIA_VISIBLE_DEVICES" not in given and not any(map(_GPU_RESOURCE.search, limits)):
        env = [*env, {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    container["env"] = env


def _disk(job: JobPlan, role: Role) -> str:
    """Room for the cache. A node that is short of disk first evicts the pods that use more than they requested."""
    wanted = parse_overrides(job.spec.overrides).get("data.cache_gib", "") if job.spec else ""
    if re.fullmatch(r"\d{1,6}(\.\d*)?", wanted) and CACHE_VARIABLE not in role.env:
        return f"{math.ceil(float(wanted)) + GIB_BESIDE_SHARDS}Gi"
    return "30Gi" if role.resource.gpu > 0 else "3Gi"


def _resources(role: Role) -> KubeObject:
    """Build requests and limits. A CPU limit would only throttle, and memory is limited only if an amount was given."""
    wanted = role.resource
    least_cpu, least_memory = (str(2 * wanted.gpu), f"{8 * wanted.gpu}Gi") if wanted.gpu > 0 else ("250m", "1Gi")
    cpu = wanted.capabilities.get("cpu") or (str(wanted.cpu) if wanted.cpu > 0 else least_cpu)
    memory = wanted.capabilities.get("memory") or (f"{wanted.memMB}Mi" if wanted.memMB > 0 else "")
    requests = {"cpu": cpu, "memory": memory or least_memory}
    return {"requests": requests} | ({"limits": {"memory": memory}} if memory else {})


def _volumes(role: Role) -> tuple[list[KubeObject], list[KubeObject]]:
    volumes: list[KubeObject] = [
        {"name": "shared-memory", "emptyDir": {"medium": "Memory"}},
        {"name": "scratch", "emptyDir": {}},
    ]
    mounts: list[KubeObject] = [{"name": name, "mountPath": path} for name, path in OWN_MOUNTS.items()]
    # The kubelet cannot mount one claim as two volumes.
    names: dict[str, str] = {}
    for mount in role.mounts:
        if not isinstance(mount, VolumeMount):
            raise UserError("The genk8s scheduler mounts only volume claims. Use type=volume, or a pod_patch.")
        if mount.src not in names:
            names[mount.src] = f"claim-{len(names)}"
            volumes.append({"name": names[mount.src], "persistentVolumeClaim": {"claimName": mount.src}})
        mounts.append({"name": names[mount.src], "mountPath": mount.dst_path, "readOnly": mount.read_only})
    return volumes, mounts


def _place(spec: KubeObject, node_selector: dict[str, str], tolerations: list[KubeObject]) -> None:
    if node_selector:
        spec["nodeSelector"] = node_selector
    # Kubernetes would leave a pod on a lost node for five minutes. A shorter toleration gets it replaced sooner.
    leave_soon = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _LOST_NODE_SECONDS}
    lost = [{"key": f"node.kubernetes.io/{state}"} | leave_soon for state in ("not-ready", "unreachable")]
    spec["tolerations"] = [*tolerations, *lost]


def _escape(text: str) -> str:
    """Escape `$` in a user's text, because the kubelet expands $(NAME) and turns $$ into $."""
    return text.replace("$", "$$").replace(_STAND_IN_FOR_INDEX, "$(GENK8S_INDEX)")


def _distinct(names: list[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, names)))


def _without_empty(fields: dict[str, Any]) -> KubeObject:
    return {key: value for key, value in fields.items() if value not in ("", [])}
