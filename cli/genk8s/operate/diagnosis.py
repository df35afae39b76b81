"""Why a job waits, or has failed: the cause and the fix."""

import re
import signal
import time

from genk8s.cluster import labels
from genk8s.cluster.client import one_line
from genk8s.operate.job import Pod
from genk8s.operate.job_snapshot import RECENT_SECONDS, JobSnapshot, pod_makers
from genk8s_trainers.utils.formatting import counted

_OPERATOR_SECONDS = 10.0
"""A running controller reacts to a new object within this time."""
_STUCK_SECONDS = 30.0
_OPERATORS = {
    "pytorchjob": "Ask the administrator to start the Kubeflow training operator, or submit with --kind job.",
    "trainjob": "Ask the administrator to start Kubeflow Trainer and JobSet, or submit with --kind job.",
    "job": "Ask the administrator whether the cluster's Job controller runs.",
}
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATE_FAILURES = ("FailedCreate", "FailedCreatePod")
_KILLED, _TERMINATED = 128 + signal.SIGKILL, 128 + signal.SIGTERM
_WAS_KILLED = f"was killed (exit code {_KILLED}), probably for running out of memory."
_LONGEST_QUOTE = 400


def why_queued(snapshot: JobSnapshot) -> str:
    refusal = snapshot.admission and snapshot.admission.condition("QuotaReserved", status="False")
    if refusal and refusal.get("message"):
        return f"Waiting in queue {snapshot.job.queue}: {_quote(refusal['message'])}."
    return f"Waiting in queue {snapshot.job.queue}, until Kueue admits it."


def why_waiting(snapshot: JobSnapshot, last_well: float) -> str | None:
    """Explain what keeps the job from running at its full size.

    Pod failures before the time `last_well` are ignored, because the job has recovered from them.
    """
    live = [pod for pod in snapshot.workers if not (pod.has_ended or pod.termination or pod.is_deleted)]
    done = sum(pod.has_succeeded for pod in snapshot.workers)
    absent = snapshot.job.size - len(live) - done
    return (
        next(filter(None, (_cannot_start(snapshot, pod) for pod in live)), None)
        or _unscheduled(snapshot, live)
        or _latest_death(snapshot, min(time.time() - last_well, RECENT_SECONDS))
        or (_missing_pods(snapshot, absent) if absent > 0 else None)
        or _no_rendezvous(snapshot)
        or _starting(snapshot, live)
    )


def why_leaving(snapshot: JobSnapshot) -> str | None:
    leaving = [pod for pod in snapshot.workers if not pod.has_ended]
    return (_stuck(leaving) or f"Waiting for {counted(len(leaving), 'pod')} to save and leave.") if leaving else None


def why_died(pods: list[Pod]) -> str | None:
    """Explain a failure from the pods' own status, which says more than the job's condition does."""
    return out_of_memory(pods) or next(filter(None, map(_death, reversed(pods))), None)


def _cannot_start(snapshot: JobSnapshot, pod: Pod) -> str | None:
    for container in (*pod.status.get("initContainerStatuses", ()), *pod.status.get("containerStatuses", ())):
        waiting = container.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason"), waiting.get("message", "")
        if reason in _PULL_FAILURES:
            return (
                f"Cannot pull the image {container['image']}: {_quote(message.rpartition(': ')[2] or reason)}. "
                "Push it, or cancel the job and submit it with another --image or a --pull-secret."
            )
        if reason in ("CreateContainerConfigError", "CreateContainerError", "RunContainerError"):
            return _missing_object(message) or f"Pod {pod.name} cannot start: {_quote(message)}."
    trouble = snapshot.latest_event([pod.name], "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
    if trouble and pod.phase == "Pending":
        return _missing_object(trouble) or f"Pod {pod.name} cannot start: {_quote(trouble)}."
    return None


def _missing_object(message: str) -> str | None:
    kinds = {
        "secret": "Secret",
        "configmap": "ConfigMap",
        "persistentvolumeclaim": "volume claim",
        "serviceaccount": "service account",
    }
    missing = re.search(rf'({"|".join(kinds)}) "(.+?)" not found', message)
    return missing and f"The {kinds[missing[1]]} {missing[2]} is missing. Create it, and the pods start by themselves."


def _unscheduled(snapshot: JobSnapshot, live: list[Pod]) -> str | None:
    refused = [(pod, condition) for pod in live if (condition := pod.condition("PodScheduled", status="False"))]
    if not refused:
        return None
    pod, condition = refused[0]
    verdict = _quote(re.split(r"\. (?:no new claims|preemption:)", condition.get("message", ""))[0])
    share = f"{len(refused)} of {counted(snapshot.job.size, 'pod')} found no node"
    if missing := _missing_object(verdict):
        return missing
    if pod.gpus and labels.GPU in verdict:
        wanted = counted(sum(pod.gpus for pod, _ in refused), "GPU")
        return f"Waiting for {wanted}: {share} with {pod.gpus} free. The scheduler says: {verdict}."
    needing = f", each with {counted(pod.gpus, 'GPU')}" if pod.gpus else ""
    return f"Waiting for nodes{needing}: {share}. The scheduler says: {verdict or condition.get('reason')}."


def _latest_death(snapshot: JobSnapshot, seconds: float) -> str | None:
    if reason := why_died([pod for pod in snapshot.workers if pod.seconds_unchanged < seconds]):
        return reason
    # The training operator deletes a failed pod at once, so this event is all that is left of it.
    event = snapshot.latest_event([snapshot.job.name], "ExitedWithCode", seconds=seconds)
    exited = re.search(r"([^. ]+) exited with code (\d+)", event or "")
    if not exited or int(exited[2]) in (0, _TERMINATED):
        return None
    if int(exited[2]) != _KILLED:
        return f"Pod {exited[1]} exited with code {exited[2]}. If it recurs, watch `genk8s logs --follow`."
    if snapshot.latest_event([exited[1]], "Killing", seconds=seconds):
        return f"Pod {exited[1]} was told to leave, and killed before it had. If a save takes long, raise --grace."
    return f"Pod {exited[1]} {_WAS_KILLED}"


def out_of_memory(pods: list[Pod]) -> str | None:
    for pod in reversed(pods):
        if (pod.termination or {}).get("reason") == "OOMKilled":
            return f"Pod {pod.name} ran out of memory."
    return None


def with_memory_advice(snapshot: JobSnapshot, reason: str) -> str:
    """Add the fix to an out-of-memory message.

    The pods cannot, because only the client knows their limit and the flags.
    """
    if "CUDA out of memory" in reason:
        return f"{reason} Submit it again with a lower train.micro_batch."
    if "out of memory" not in reason:
        return reason
    limit = snapshot.memory_limit
    at = f"Each pod's memory limit is {limit}" if limit else "The pods have no memory limit"
    return f"{reason} {at}: submit it again with more --memory, or a lower train.micro_batch or data.workers."


def _death(pod: Pod) -> str | None:
    if pod.phase == "Failed" and pod.status.get("message"):
        return f"Pod {pod.name} was ended by its node: {_quote(pod.status['message'])}."
    ended = pod.termination
    if not ended or ended["exitCode"] in (0, _TERMINATED) or pod.is_deleted:
        return None
    if ended["exitCode"] == _KILLED:
        return f"Pod {pod.name} {_WAS_KILLED}"
    # Two lines hold all of a launcher's message, and the most telling part of a traceback or a log.
    last_words = " ".join(ended.get("message", "").strip().splitlines()[-2:])
    return f"Pod {pod.name} exited with code {ended['exitCode']}" + (f": {_quote(last_words)}." if last_words else ".")


def _missing_pods(snapshot: JobSnapshot, count: int) -> str:
    job = snapshot.job
    if any(pod.is_deleted and not pod.has_ended for pod in snapshot.workers):
        return _stuck(snapshot.workers) or "Pods are saving and leaving, and new ones will take their place."
    if refusal := _refusal(snapshot, pod_makers(job)):
        return refusal
    if not job.status and not snapshot.workers and job.age > _OPERATOR_SECONDS:
        return f"No operator has taken up this {job.manifest['kind']}. {_OPERATORS[job.kind]}"
    waiting = f"Waiting for {counted(count, 'pod')} to be created."
    if job.kind == "pytorchjob" and not snapshot.workers and job.age > _OPERATOR_SECONDS:
        return f"{waiting} If the operator gang-schedules, it creates none until {job.size_range[0]} fit at once."
    return waiting


def _stuck(pods: list[Pod]) -> str | None:
    pod = next((pod for pod in pods if pod.seconds_overdue > _STUCK_SECONDS), None)
    return f"Pod {pod.name} does not leave. Ask the administrator whether node {pod.node} is down." if pod else None


def _refusal(snapshot: JobSnapshot, makers: list[str]) -> str | None:
    message = snapshot.latest_event(makers, *_CREATE_FAILURES)
    if message is None:
        return None
    if quota := re.search(r"(?:exceeded|failed) quota: (.*)", message):
        return f"A quota of the namespace holds pods back: {_quote(quota[1])}. Ask for less, or cancel another job."
    return _missing_object(message) or f"The cluster refuses the pods: {_quote(message.split('forbidden: ')[-1])}."


def _no_rendezvous(snapshot: JobSnapshot) -> str | None:
    servers = [pod for pod in snapshot.pods if not pod.is_worker and not pod.is_deleted]
    if not snapshot.job.run or snapshot.job.size_range[1] == 1:
        return None
    if any(pod.is_running or pod.has_succeeded for pod in servers):
        return None
    if servers:
        server = servers[-1]
        unscheduled = server.condition("PodScheduled", status="False") or {}
        trouble = _cannot_start(snapshot, server) or _death(server) or unscheduled.get("message")
    else:
        trouble = _refusal(snapshot, [labels.rendezvous_name(snapshot.job.name)])
    return f"Waiting for the rendezvous. {trouble or ('Its pod is starting.' if servers else 'It has no pod yet.')}"


def _starting(snapshot: JobSnapshot, live: list[Pod]) -> str | None:
    count = sum(not pod.is_running for pod in live)
    text = f"Starting {count} of {counted(snapshot.job.size, 'pod')}; a first pull of the image takes a while."
    return text if count else None


def _quote(text: str) -> str:
    return one_line(text, _LONGEST_QUOTE)
