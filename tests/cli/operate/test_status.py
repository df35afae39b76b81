import dataclasses
import json
import time

import pytest

from genk8s.operate.job_snapshot import JobSnapshot
from genk8s.operate.progress import JobProgress, parse_log
from genk8s.operate.status import assess
from genk8s.terminal.job_status import describe_jobs, describe_status, status_line
from genk8s_trainers.runs.run import StartupFailure
from tests.cli.operate.manifests import ago, exited, job, pod, silent
from tests.support.programs import assert_refused, genk8s

TRAINING = JobProgress(step=120, total_steps=1000, loss=2.5, seconds_left=4000, durable_step=100, is_training=True)
CREATING = {"waiting": {"reason": "ContainerCreating"}}
EVICTED = {"reason": "Evicted", "message": "The node was low on resource: ephemeral-storage."}
COLLECTED = time.time()


@pytest.fixture(autouse=True)
def _still_clock(monkeypatch):
    """The cases' timestamps are made when tests are collected, which may be many minutes before they run."""
    monkeypatch.setattr(time, "time", lambda: COLLECTED)


def status(workload, pods, progress=None):
    return assess(JobSnapshot(workload, [*pods, pod(9, role="rendezvous")], []), progress or JobProgress())


@pytest.mark.parametrize(
    ("workload", "pods", "progress", "state", "words"),
    [
        (job(), [pod(0), pod(1)], TRAINING, "running", None),
        (job(), [pod(0), pod(1)], None, "starting", "connecting"),
        (job(3), [pod(0), pod(1), pod(2, "Pending", CREATING)], TRAINING, "running", "Starting 1 of 3 pods"),
        # The run's record says that it trains for a minute after its pods have died.
        (job(), [pod(0), exited(137, reason="OOMKilled")], TRAINING, "waiting", "ran out of memory. Each pod's"),
        (job(), [pod(0), pod(1, "Failed", CREATING, **EVICTED)], None, "waiting", "low on resource"),
        (job(), [pod(0), exited(128, message="Trace\n  x\nOSError: no")], None, "waiting", "128: x OSError: no."),
        (job(), [pod(0), exited(143)], None, "waiting", "1 pod to be created"),
        (job(), [pod(0), exited(137, changed=3600)], None, "waiting", "1 pod to be created"),
        (job(), [pod(0), pod(1), exited(137, 2)], TRAINING, "running", None),
        (job(), [pod(0), pod(1, deleted=-100)], None, "waiting", "saving and leaving"),
        (job(), [pod(0), pod(1, deleted=100)], None, "waiting", "whether node gpu-1 is down"),
        (job(), [pod(0), silent()], TRAINING, "waiting", "kubectl taint node gpu-1 node.kubernetes.io/out-of-service"),
        (job(3), [pod(0), silent(), pod(2)], TRAINING, "running", "Pod a-1 is stuck"),
        (job(), [exited(0, 0), silent()], None, "finished", "Pod a-1 is stuck"),
        (job(run=None), [exited(0, 0), pod(1, deleted=100)], None, "finished", "Pod a-1 is stuck"),
        (job(), [silent()], JobProgress(is_complete=True), "finished", "Pod a-1 is stuck"),
        (job(), [exited(2, 0, message="No data."), silent()], None, "failed", "No data. Pod a-1 is stuck"),
        (job(suspend=True), [silent()], None, "suspended", "Pod a-1 is stuck"),
        (job(suspend=True), [pod(1, deleted=-100)], None, "suspending", "1 pod to save"),
        (job(suspend=True), [exited(143)], None, "suspended", "genk8s resume"),
        (job(), [pod(0), exited(0)], None, "finishing", None),
        (job(), [pod(0), pod(1)], JobProgress(is_complete=True), "finishing", None),
        (job(nodes="2:2", run=None), [pod(0), exited(0)], TRAINING, "running", None),
        (job(conditions=["SuccessCriteriaMet"]), [exited(143)], None, "finished", None),
        (job(conditions=["Failed"]), [exited(2, message="genk8s: No data.")], None, "failed", "No data."),
        (job(conditions=["Failed"]), [], JobProgress(failure="CUDA out of memory."), "failed", "train.micro_batch"),
    ],
)
def test_the_state_and_its_reason(workload, pods, progress, state, words):
    found = status(workload, pods, progress)
    assert found.state == state
    assert found.reason is None if words is None else words in found.reason


@pytest.mark.parametrize(
    ("progress", "code"),
    [
        (JobProgress(), 2),
        (JobProgress(failure="Gave up."), 1),
        (JobProgress(failure="No data.", is_users_mistake=True), 2),
    ],
)
def test_only_a_mistake_exits_2(progress, code):
    assert status(job(conditions=["Failed"]), [exited(2)], progress).exit_code == code


def test_a_death_that_only_events_tell_of():
    def reason(progress, *events):
        return assess(JobSnapshot(job(), [pod(0)], list(events)), progress).reason

    def event(about, why, message):
        return {"involvedObject": {"name": about}, "reason": why, "message": message, "lastTimestamp": ago(60)}

    killed = event("a", "ExitedWithCode", "Pod: lab.a-worker-1 exited with code 137")
    assert "a-worker-1 was killed (exit code 137), probably for running out of memory" in reason(JobProgress(), killed)
    assert "--grace" in reason(JobProgress(), event("a-worker-1", "Killing", "Stopping container pytorch"), killed)
    assert reason(JobProgress(began=time.time() - 30), killed) == "Waiting for 1 pod to be created."


def test_a_long_pause_before_a_replacement_is_explained():
    lost = exited(143)
    lost.manifest["metadata"]["annotations"] = {"batch.kubernetes.io/job-index-ignored-failure-count": "4"}
    assert "waits 2m 40s to replace pod a-1" in status(job(), [pod(0), lost]).reason


def test_tolerations_that_a_flavor_has_replaced_are_named():
    workload, waiting = job(), pod(1, "Pending", CREATING)
    waiting.status["conditions"] = [{"type": "PodScheduled", "status": "False", "message": "4 had untolerated taint"}]
    assert "flavor" not in status(workload, [pod(0), waiting]).reason
    workload.manifest["spec"]["runtimePatches"] = [{"manager": "kueue.x-k8s.io/manager", "spec": {"tolerations": []}}]
    assert "kubectl edit resourceflavor" in status(workload, [pod(0), waiting]).reason


def test_a_report_has_the_progress():
    found = status(job(), [pod(0), pod(1)], dataclasses.replace(TRAINING, restarts=3))
    assert (
        status_line(found)
        == "running  nodes 2/2  step 120/1000  loss 2.5  time left 1h 06m  saved step 100  restarts 3"
    )
    assert "2 of 2 run, with 16 GPUs (may have 2 to 4)" in describe_status(found)
    assert describe_jobs([found]).splitlines()[1].split()[:7] == ["a", "job", "-", "running", "2/2", "16", "120/1000"]
    assert json.loads(json.dumps(dataclasses.asdict(found)))["state"] == "running"


def test_of_many_pods_the_troubled_ones_are_shown():
    text = describe_status(status(job(64, "64:64"), [*map(pod, range(63)), pod(63, "Pending", CREATING)]))
    assert "a-63  ContainerCreating" in text
    assert text.endswith("and 55 more")


def test_a_pods_last_words_cannot_steer_the_terminal():
    found = status(job(conditions=["Failed"]), [exited(2, message="\x1b[2Jgone")])
    assert "?[2Jgone" in describe_status(found)
    assert "?[2Jgone" in status_line(found)


def test_progress_is_read_from_a_log():
    lines = [
        "10:00:00 Attempt 3 of s3://bucket/runs/a: 16 processes on 2 nodes.",
        "[rank 0] 10:00:09 Rank 0 of 16 trains on cuda:0 from step 500 to 9000: 9 parameters, 4 samples of each 64.",
        "[rank 0] 10:00:20 step 520/9000  aux_loss 7  loss 1.5e-05  lr 0.001  norm 1  0.5 s/step  1d 2h left",
    ]
    assert parse_log(lines) == JobProgress(520, 9000, 1.5e-5, 93600, 500, 2, is_training=True)
    lines += ["[rank 0] 10:00:21 Saved step 521 in 0.3 s.", "10:00:22 Attempt 3 ended: preempted."]
    assert parse_log(lines) == JobProgress(521, 9000, 1.5e-5, None, 521, 2)


@pytest.mark.parametrize("command", ["list", "status a", "logs a", "scale a 2", "suspend a", "resume a", "cancel a"])
def test_no_kubeconfig(command):
    assert_refused(genk8s(*command.split(), check=False), "no kubeconfig", "KUBECONFIG")


@pytest.mark.parametrize("arguments", [[], ["2", "--nodes", "3"]])
def test_scale_needs_one_size(arguments):
    assert_refused(genk8s("scale", "a", *arguments, check=False), "one number of nodes")


@pytest.mark.parametrize(("pods", "began", "is_named"), [(2, 20, True), (3, 0, True), (3, 20, False)])
def test_a_node_that_could_not_start_is_named_until_the_job_is_whole_again(pods, began, is_named):
    failure = StartupFailure("Node gpu-7 should have 8 GPUs, and torch finds 0.", "a-worker-2", 10)
    progress = dataclasses.replace(TRAINING, began=began, startup_failure=failure)
    found = status(job(3), [pod(number) for number in range(pods)], progress)
    assert ("Node gpu-7" in (found.reason or "")) == is_named
