"""Why a job waits, or has failed: the cause and the fix."""

import json
import re
import signal
import time

from genk8s.cluster import labels
from genk8s.cluster.client import one_line
from genk8s.cluster.queues import how_to_enable
from genk8s.operate.job import Pod
from genk8s.operate.job_snapshot import RECENT_SECONDS, JobSnapshot, pod_makers
from genk8s_trainers.utils.formatting import counted, duration, some_of

OPENSHIFT_FIX = "Have the administrator run `helm upgrade genk8s CHART --reset-then-reuse-values --set openshift=true`."

_OPERATOR_SECONDS = 10.0
"""A running controller reacts to a new object within this time."""
_FIRST_BACK_OFF_SECONDS, _LONGEST_BACK_OFF_SECONDS = 10, 600
_LOSS_COUNTS = ("batch.kubernetes.io/job-index-failure-count", "batch.kubernetes.io/job-index-ignored-failure-count")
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


def why_gated(snapshot: JobSnapshot) -> str:
    job = snapshot.job
    if trouble := _helper_trouble(snapshot, labels.SUPERVISOR, labels.supervisor_name(job.name)):
        trouble = f" Its supervisor, which will start it, does not run. {trouble}"
    if not job.after:
        return f"Waiting to be started.{trouble or ''}"
    return f"Waiting for {some_of(job.awaited_names, 4)} to finish.{trouble or ''}"


def why_paused(snapshot: JobSnapshot, until: float) -> str:
    least, clock = snapshot.job.size_range[0], time.strftime("%H:%M", time.localtime(until))
    return (
        f"Fewer than {least} pods could train for too long, so it has given its nodes back. It asks again at {clock}, "
        "or on `genk8s resume`."
    )


def why_queued(snapshot: JobSnapshot) -> str:
    job, admission = snapshot.job, snapshot.admission
    if admission is None and snapshot.knows_admission and job.age > _OPERATOR_SECONDS:
        return f"Kueue has not taken up this {job.manifest['kind']}. {how_to_enable(job.kind)}"
    if admission and admission.has_timed_out:
        fix = "the administrator can set Kueue's waitForPodsReady.recoveryTimeout to 0s"
        return (
            f"Waiting in queue {job.queue} again: Kueue took it off its nodes, as not all of its pods ran in time. "
            f"If that recurs, ask for fewer --nodes, or {fix}."
        )
    refusal = admission and admission.condition("QuotaReserved", status="False")
    if refusal and refusal.get("message"):
        return f"Waiting in queue {job.queue}: {_quote(refusal['message'])}."
    return f"Waiting in queue {job.queue}, until Kueue admits it."


def why_waiting(snapshot: JobSnapshot, last_well: float) -> str | None:
    """Explain what keeps the job from running at its full size.

    Pod failures before the time `last_well` are ignored, because the job has recovered from them.
    """
    live = [pod for pod in snapshot.workers if not (pod.has_ended or pod.termination or pod.is_deleted)]
    done = sum(pod.has_succeeded for pod in snapshot.workers)
    absent = snapshot.job.size - len(live) - done
    return (
        why_lost(snapshot.workers)
        or next(filter(None, (_cannot_start(snapshot, pod) for pod in live)), None)
        or _unscheduled(snapshot, live)
        or _latest_death(snapshot, min(time.time() - last_well, RECENT_SECONDS))
        or (_missing_pods(snapshot, absent) if absent > 0 else None)
        or _no_rendezvous(snapshot)
        or _starting(snapshot, live)
    )


def why_leaving(snapshot: JobSnapshot) -> str | None:
    leaving = [pod for pod in snapshot.workers if not (pod.has_ended or pod.is_lost)]
    return f"Waiting for {counted(len(leaving), 'pod')} to save and leave." if leaving else None


def why_lost(pods: list[Pod]) -> str | None:
    if (pod := next((pod for pod in pods if pod.is_lost), None)) is None:
        return None
    return (
        f"Pod {pod.name} is stuck on a node that does not answer. Ask the administrator whether node {pod.node} is "
        f"down, and if so to run `kubectl taint node {pod.node} node.kubernetes.io/out-of-service=nodeshutdown:"
        "NoExecute`. `genk8s cancel` does not wait for it."
    )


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
    if "untolerated taint" in verdict and _has_flavors_tolerations(snapshot):
        return (
            f"{share}, and the queue's flavor has replaced their tolerations. The scheduler says: {verdict}. "
            "Submit it with --kind job, or have the administrator add them with `kubectl edit resourceflavor`."
        )
    if pod.gpus and labels.GPU in verdict:
        wanted = counted(sum(pod.gpus for pod, _ in refused), "GPU")
        return f"Waiting for {wanted}: {share} with {pod.gpus} free. The scheduler says: {verdict}."
    needing = f", each with {counted(pod.gpus, 'GPU')}" if pod.gpus else ""
    return f"Waiting for nodes{needing}: {share}. The scheduler says: {verdict or condition.get('reason')}."


def _has_flavors_tolerations(snapshot: JobSnapshot) -> bool:
    """Whether Kueue's runtime patch has the last word on a TrainJob's tolerations."""
    last = (snapshot.job.manifest["spec"].get("runtimePatches") or [{}])[-1]
    return last.get("manager", "").startswith("kueue.") and '"tolerations":' in json.dumps(last)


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
        return "Pods are saving and leaving, and new ones will take their place."
    if refusal := _refusal(snapshot, pod_makers(job)):
        return refusal
    if refusal := snapshot.latest_event([job.name], "TrainJobResourcesCreationFailed", "JobCreationFailed"):
        fix = "Cancel the job, and correct what this names or submit with --kind job."
        return f"The cluster refuses this TrainJob's JobSet: {_quote(refusal)}. {fix}"
    if delay := _back_off(snapshot):
        return delay
    if not job.status and not snapshot.workers and job.age > _OPERATOR_SECONDS:
        return f"No operator has taken up this {job.manifest['kind']}. {_OPERATORS[job.kind]}"
    waiting = f"Waiting for {counted(count, 'pod')} to be created."
    if job.kind == "pytorchjob" and not snapshot.workers and job.age > _OPERATOR_SECONDS:
        return f"{waiting} If the operator gang-schedules, it creates none until {job.size_range[0]} fit at once."
    return waiting


def _back_off(snapshot: JobSnapshot) -> str | None:
    """The Job controller doubles its pause with each pod that an index has lost, even to a pre-emption."""
    for pod in {pod.index: pod for pod in snapshot.workers}.values():
        earlier = sum(int(pod.annotations.get(key, 0)) for key in _LOSS_COUNTS)
        if pod.phase == "Failed" and earlier >= 3:
            pause = duration(min(_FIRST_BACK_OFF_SECONDS * 2**earlier, _LONGEST_BACK_OFF_SECONDS))
            return (
                f"Kubernetes waits {pause} to replace pod {pod.name}, as {earlier} were lost in its place before. "
                "Cancel the job and submit it again to clear that count; --kind pytorchjob has no such pause."
            )
    return None


def _refusal(snapshot: JobSnapshot, makers: list[str]) -> str | None:
    message = snapshot.latest_event(makers, *_CREATE_FAILURES)
    if message is None:
        return None
    if "security context constraint" in message and "must be in the ranges" in message:
        return f"OpenShift refuses the pods' user id. {OPENSHIFT_FIX} Then cancel the job, and submit it again."
    if quota := re.search(r"(?:exceeded|failed) quota: (.*)", message):
        return f"A quota of the namespace holds pods back: {_quote(quota[1])}. Ask for less, or cancel another job."
    return _missing_object(message) or f"The cluster refuses the pods: {_quote(message.split('forbidden: ')[-1])}."


def _no_rendezvous(snapshot: JobSnapshot) -> str | None:
    if not snapshot.job.run or snapshot.job.is_sweep or snapshot.job.size_range[1] == 1:
        return None
    trouble = _helper_trouble(snapshot, labels.RENDEZVOUS, labels.rendezvous_name(snapshot.job.name))
    return trouble and f"Waiting for the rendezvous. {trouble}"


def _helper_trouble(snapshot: JobSnapshot, role: str, maker: str) -> str | None:
    """Why the rendezvous or the supervisor does not run, or None if it does."""
    pods = [pod for pod in snapshot.pods if pod.labels.get(labels.ROLE) == role and not pod.is_deleted]
    if any(pod.is_running or pod.has_succeeded for pod in pods):
        return None
    if not pods:
        return _refusal(snapshot, [maker]) or "It has no pod yet."
    unscheduled = pods[-1].condition("PodScheduled", status="False") or {}
    return _cannot_start(snapshot, pods[-1]) or _death(pods[-1]) or unscheduled.get("message") or "Its pod is starting."


def _starting(snapshot: JobSnapshot, live: list[Pod]) -> str | None:
    count = sum(not pod.is_running for pod in live)
    text = f"Starting {count} of {counted(snapshot.job.size, 'pod')}; a first pull of the image takes a while."
    return text if count else None


def _quote(text: str) -> str:
    return one_line(text, _LONGEST_QUOTE)
