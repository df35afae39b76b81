"""A job of any of the three kinds, and its pods, read from their manifests."""

import dataclasses
import time
from datetime import datetime

from genk8s.cluster import labels
from genk8s.cluster.client import POD, WORKLOADS, Cluster, KubeObject
from genk8s.cluster.lookup import workloads
from genk8s_trainers.errors import UserError, unknown

_STUCK_SECONDS = 30.0
_KINDS = {resource.kind: kind for kind, resource in WORKLOADS.items()}


def seconds_since(timestamp: str) -> float:
    return time.time() - datetime.fromisoformat(timestamp).timestamp()


def suspending(kind: str, suspend: bool) -> KubeObject:
    return {"spec": {"runPolicy": {"suspend": suspend}} if kind == "pytorchjob" else {"suspend": suspend}}


def annotating(annotations: dict[str, str | None]) -> KubeObject:
    """A patch that sets these annotations, and removes those that are None."""
    return {"metadata": {"annotations": annotations}}


@dataclasses.dataclass(frozen=True)
class _Object:
    manifest: KubeObject

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.manifest["metadata"]["uid"])

    @property
    def labels(self) -> dict[str, str]:
        return self.manifest["metadata"].get("labels") or {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.manifest["metadata"].get("annotations") or {}

    @property
    def created(self) -> float:
        return datetime.fromisoformat(self.manifest["metadata"]["creationTimestamp"]).timestamp()

    @property
    def age(self) -> float:
        return max(0.0, time.time() - self.created)

    @property
    def is_deleted(self) -> bool:
        return "deletionTimestamp" in self.manifest["metadata"]

    @property
    def status(self) -> KubeObject:
        return self.manifest.get("status") or {}

    def condition(self, *types: str, status: str = "True") -> KubeObject | None:
        conditions = self.status.get("conditions") or []
        return next((entry for entry in conditions if entry["type"] in types and entry["status"] == status), None)


class Job(_Object):
    """The PyTorchJob, Job or TrainJob that has the job's name."""

    @property
    def kind(self) -> str:
        return _KINDS[self.manifest["kind"]]

    @property
    def run(self) -> str | None:
        return self.annotations.get(labels.RUN)

    @property
    def is_sweep(self) -> bool:
        """If so, `run` is the sweep."""
        return self.annotations.get(labels.TASK) == "sweep"

    @property
    def queue(self) -> str | None:
        return self.annotations.get(labels.LATER_QUEUE) or self.labels.get(labels.QUEUE)

    @property
    def id(self) -> str:
        return self.annotations.get(labels.JOB_ID, "")

    @property
    def is_gated(self) -> bool:
        """Whether its supervisor has yet to start it."""
        return labels.AFTER in self.annotations

    @property
    def after(self) -> list[str]:
        """The jobs that it still waits for, each as NAME or NAME/JOB_ID."""
        return list(filter(None, self.annotations.get(labels.AFTER, "").split(",")))

    @property
    def awaited_names(self) -> list[str]:
        return [entry.partition("/")[0] for entry in self.after]

    @property
    def retry_at(self) -> float | None:
        text = self.annotations.get(labels.RETRY_AT, "")
        return float(text) if text.isdecimal() and self.is_suspended else None

    @property
    def size(self) -> int:
        spec = self.manifest["spec"]
        if self.kind == "pytorchjob":
            return int(spec["pytorchReplicaSpecs"]["Worker"].get("replicas", 1))
        return int(spec["parallelism"] if self.kind == "job" else spec.get("trainer", {}).get("numNodes", 1))

    @property
    def size_range(self) -> tuple[int, int]:
        least, _, most = self.annotations.get(labels.NODES, "").partition(":")
        return (int(least), int(most)) if least.isdecimal() and most.isdecimal() else (self.size, self.size)

    @property
    def is_suspended(self) -> bool:
        spec = self.manifest["spec"]
        return bool((spec.get("runPolicy", {}) if self.kind == "pytorchjob" else spec).get("suspend"))

    @property
    def has_succeeded(self) -> bool:
        return self.condition("Succeeded", "Complete", "SuccessCriteriaMet") is not None

    @property
    def failure(self) -> KubeObject | None:
        if message := self.annotations.get(labels.FAILURE):
            return {"message": message}
        return self.condition("Failed", "FailureTarget")

    @property
    def has_ended(self) -> bool:
        return self.has_succeeded or self.failure is not None

    def size_patch(self, size: int) -> KubeObject:
        if self.kind == "pytorchjob":
            return {"spec": {"pytorchReplicaSpecs": {"Worker": {"replicas": size}}}}
        patch: KubeObject = {"spec": {"parallelism": size, "completions": size}}
        if self.queue:
            # Kueue refuses a least size that is not below the size.
            least = self.size_range[0]
            patch |= annotating({labels.QUEUE_LEAST: str(least) if least < size else None})
        return patch

    def suspension_patch(self, suspend: bool) -> KubeObject:
        return suspending(self.kind, suspend)


class Admission(_Object):
    """The Workload by which Kueue admits a job."""

    @property
    def is_active(self) -> bool:
        return bool(self.manifest["spec"].get("active", True))

    @property
    def has_timed_out(self) -> bool:
        """Whether Kueue has taken the job off its nodes because not all of its pods ran."""
        return (self.condition("Evicted") or {}).get("reason") == "PodsReadyTimeout"


class Pod(_Object):
    @property
    def is_worker(self) -> bool:
        return self.labels.get(labels.ROLE) == labels.WORKER

    @property
    def index(self) -> int:
        return next((int(self.labels[key]) for key in labels.INDEX_LABEL.values() if key in self.labels), 0)

    @property
    def phase(self) -> str:
        return str(self.status.get("phase", "Pending"))

    @property
    def has_ended(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def has_succeeded(self) -> bool:
        """The exit code counts too, because the pod's phase lags a second or two behind its container."""
        return self.phase == "Succeeded" or (self.termination or {}).get("exitCode") == 0

    @property
    def seconds_unchanged(self) -> float:
        changes = (condition.get("lastTransitionTime") for condition in self.status.get("conditions") or [])
        return min(map(seconds_since, filter(None, changes)), default=self.age)

    @property
    def seconds_overdue(self) -> float:
        """Seconds for which a deleted pod has outlived its grace period."""
        return max(0.0, seconds_since(self.manifest["metadata"]["deletionTimestamp"])) if self.is_deleted else 0.0

    @property
    def is_lost(self) -> bool:
        """Whether its node has stopped answering, so that the pod's status may never change again."""
        # Kubernetes marks the pods of a silent node as not ready, and leaves what the kubelet last said of containers.
        is_silent = self.condition("Ready", status="False") and self.condition("ContainersReady")
        is_unheard = bool(is_silent) and not self.manifest["spec"].get("readinessGates")
        return not self.has_ended and (is_unheard or self.seconds_overdue > _STUCK_SECONDS)

    @property
    def is_present(self) -> bool:
        """Whether it is on a node that answers, and has not ended."""
        return bool(self.node) and not (self.has_ended or self.is_lost)

    @property
    def node(self) -> str | None:
        name: str | None = self.manifest["spec"].get("nodeName")
        return name

    @property
    def container(self) -> KubeObject:
        """The training container. It is found by name, because a service mesh may insert a sidecar before it."""
        containers: list[KubeObject] = self.manifest["spec"]["containers"]
        return next((one for one in containers if one["name"] in labels.WORKER_CONTAINER.values()), containers[0])

    @property
    def container_status(self) -> KubeObject:
        statuses = self.status.get("containerStatuses") or []
        return next((status for status in statuses if status["name"] == self.container["name"]), {})

    @property
    def is_running(self) -> bool:
        return "running" in self.container_status.get("state", {}) and self.is_present and not self.is_deleted

    @property
    def has_log(self) -> bool:
        return not (self.is_lost or {"running", "terminated"}.isdisjoint(self.container_status.get("state", {})))

    @property
    def termination(self) -> KubeObject | None:
        """How the container last ended, or None while it is running."""
        state, before = (self.container_status.get(key, {}) for key in ("state", "lastState"))
        return None if "running" in state else state.get("terminated") or before.get("terminated")

    def limit(self, resource: str) -> str | None:
        limits: dict[str, str] = self.container.get("resources", {}).get("limits", {})
        return limits.get(resource)

    @property
    def gpus(self) -> int:
        return int(self.limit(labels.GPU) or 0)


def get_job(cluster: Cluster, name: str) -> Job | None:
    return next(map(Job, workloads(cluster, name)), None) if labels.is_job_name(name) else None


def find_job(cluster: Cluster, name: str) -> Job:
    if job := get_job(cluster, name):
        return job
    raise no_such_job(cluster, name)


def change_job(cluster: Cluster, job: Job, patch: KubeObject) -> None:
    """Patch the workload. That is refused with status 409 if it has changed since `job` was read."""
    version = {"resourceVersion": job.manifest["metadata"]["resourceVersion"]}
    cluster.patch(WORKLOADS[job.kind], job.name, patch | {"metadata": patch.get("metadata", {}) | version})


def no_such_job(cluster: Cluster, name: str) -> UserError:
    names = [workload["metadata"]["name"] for workload in workloads(cluster)]
    return unknown("job", name, names, f"`genk8s list` shows those of namespace {cluster.namespace}.")


def find_pods(cluster: Cluster, job: str | None, role: str | None = None) -> list[Pod]:
    """Return the pods of one job or of all jobs, oldest first."""
    return sorted(map(Pod, cluster.find(POD, labels.selector(job, role))), key=lambda pod: (pod.created, pod.index))
