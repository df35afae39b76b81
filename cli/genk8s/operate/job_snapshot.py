"""A job with its pods, events and queue admission, as the cluster reports them at one moment."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from genk8s.cluster import labels
from genk8s.cluster.client import EVENT, Cluster, KubeObject, RefusedError
from genk8s.cluster.queues import find_workloads
from genk8s.operate.job import Admission, Job, Pod, find_pods, seconds_since
from genk8s_trainers.errors import UserError

RECENT_SECONDS = 1200.0
"""This exceeds a controller's longest back-off, so a problem with no newer event has been resolved."""


@dataclasses.dataclass(frozen=True)
class JobSnapshot:
    job: Job
    pods: list[Pod]
    events: list[KubeObject]
    """The events about the job's objects and pods, oldest first."""
    admission: Admission | None = None
    knows_admission: bool = False
    """Whether Kueue's Workloads could be read, so that no `admission` means that there is none."""

    @property
    def workers(self) -> list[Pod]:
        return [pod for pod in self.pods if pod.is_worker]

    @property
    def running(self) -> int:
        return sum(pod.is_running for pod in self.workers)

    @property
    def is_stranded(self) -> bool:
        """Whether its controller waits for nothing but pods that are lost or have no node, perhaps for ever."""
        left = [pod for pod in self.workers if not pod.has_ended]
        is_ours = labels.TASK in self.job.annotations
        return is_ours and bool(left) and not any(pod.is_present for pod in left)

    @property
    def has_succeeded(self) -> bool:
        return self.job.has_succeeded or (self.is_stranded and self.has_finishing_pod)

    @property
    def has_finishing_pod(self) -> bool:
        """One of genk8s's pods succeeds only when the whole work is done. In a sweep that holds for the first pod."""
        return any(pod.has_succeeded and not (self.job.is_sweep and pod.index) for pod in self.workers)

    @property
    def has_refused_pod(self) -> bool:
        """Whether a pod has exited with the code that no restart can mend."""
        return any((pod.termination or {}).get("exitCode") == UserError.exit_code for pod in self.workers)

    @property
    def has_ended(self) -> bool:
        return self.job.has_ended or self.has_succeeded or (self.is_stranded and self.has_refused_pod)

    @property
    def memory_limit(self) -> str | None:
        """The workers' memory limit.

        A PyTorchJob's failed pods are deleted at once, so its template is the fallback.
        """
        replicas = self.job.manifest["spec"].get("pytorchReplicaSpecs", {})
        pods = [*self.workers, *(Pod(replica["template"]) for replica in replicas.values())]
        return next((pod.limit("memory") for pod in pods), None)

    def latest_event(self, names: Sequence[str], *reasons: str, seconds: float = RECENT_SECONDS) -> str | None:
        recent = (event for event in reversed(self.events) if seconds_since(_last_seen(event)) < seconds)
        about = (event for event in recent if event["involvedObject"].get("name") in names)
        return next((event.get("message", "") for event in about if event.get("reason") in reasons), None)


def observe(cluster: Cluster, jobs: Sequence[Job]) -> list[JobSnapshot]:
    """Take a snapshot of each job, with a number of requests that does not grow with the number of jobs."""
    pods: dict[str, list[Pod]] = defaultdict(list)
    for pod in find_pods(cluster, jobs[0].name if len(jobs) == 1 else None):
        pods[pod.labels[labels.JOB]].append(pod)
    events: dict[str, list[KubeObject]] = defaultdict(list)
    admissions: dict[str, Admission] | None = None
    # Events and admissions only add detail, so it is no error if the user may not list them.
    with contextlib.suppress(RefusedError):
        for fields in ("type=Warning", "reason=ExitedWithCode", "reason=Killing"):
            for event in cluster.find(EVENT, fields=fields):
                events[event["involvedObject"].get("name", "")].append(event)
    if any(job.queue for job in jobs):
        with contextlib.suppress(RefusedError):
            admissions = find_admissions(cluster)
    return [
        JobSnapshot(
            job,
            pods[job.name],
            _own(events, job, pods[job.name]),
            (admissions or {}).get(job.uid),
            knows_admission=admissions is not None,
        )
        for job in jobs
    ]


def glance(cluster: Cluster, job: Job) -> JobSnapshot:
    """A snapshot with the pods alone, which takes one request."""
    return JobSnapshot(job, find_pods(cluster, job.name), [])


def find_admissions(cluster: Cluster) -> dict[str, Admission]:
    """Return Kueue's Workloads, keyed by the uid of the job that each one admits."""
    found = find_workloads(cluster)
    return {owner["uid"]: Admission(item) for item in found for owner in item["metadata"].get("ownerReferences", [])}


def pod_makers(job: Job) -> list[str]:
    """The names of the objects whose controllers create the workers."""
    return [job.name, f"{job.name}-node-0"] if job.kind == "trainjob" else [job.name]


def _own(events: dict[str, list[KubeObject]], job: Job, pods: list[Pod]) -> list[KubeObject]:
    """Select this job's events. Events outlive their objects, and an earlier job or pod may have had the same name."""
    began = job.manifest["metadata"]["creationTimestamp"]
    makers = (*pod_makers(job), labels.rendezvous_name(job.name), labels.supervisor_name(job.name))
    own = [event for name in makers for event in events[name]]
    gone = (f"{job.name}-worker-{index}" for index in range(job.size_range[1]))
    own += [event for name in gone for event in events.get(name, ()) if event.get("reason") == "Killing"]
    own = [event for event in own if event["metadata"]["creationTimestamp"] >= began]
    own += [event for pod in pods for event in events[pod.name] if event["involvedObject"].get("uid") == pod.uid]
    return sorted(own, key=_last_seen)


def _last_seen(event: KubeObject) -> str:
    return str(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"])
