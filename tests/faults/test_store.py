"""A store that misbehaves while a job runs."""

import itertools
import random
import signal
import subprocess
import threading

import pytest

from genk8s_trainers.runs import Run
from tests.support.job import RECIPE, causes
from tests.support.programs import genk8s, invoke, wait_for
from tests.support.proxy import RESET, refusal

chaos = pytest.mark.chaos
REQUESTS_OF_AN_UPLOAD = 9
"""A multipart upload's start, two parts and end; four small shards; the manifest."""


def test_uploads_go_through_errors_resets_lost_answers_and_expired_credentials(new_job, out, proxy):
    rng, fired = random.Random(0), set()
    faults = {"503": refusal(503, "SlowDown"), "reset": RESET, "lost": RESET, "expired": refusal(400, "ExpiredToken")}

    def flaky(exchange):
        # The second rank writes the model, and that is its first request to the store.
        if exchange.writes_checkpoint and "model-" in exchange.path and "first" not in fired:
            fired.add("first")
            return faults["expired"]
        if not exchange.writes_checkpoint or rng.random() < 0.6:
            return None
        fired.add(kind := rng.choice(list(faults)))
        if kind == "lost":
            exchange.forward()
        return faults[kind]

    proxy.rule = flaky
    job = new_job(out, "checkpoint.keep_every=30")
    job.add_node(procs=2)
    summary = job.finish()
    assert fired == {"first", *faults}
    assert (causes(summary), summary["checkpoint_failures"]) == (["finished"], 0)
    assert [checkpoint["step"] for checkpoint in summary["checkpoints"]] == list(range(30, 301, 30))


@pytest.mark.parametrize(
    "fatal", [pytest.param(number, marks=() if number == 5 else chaos) for number in range(REQUESTS_OF_AN_UPLOAD + 1)]
)
def test_the_writer_is_killed_at_each_request_of_an_upload(new_job, out, proxy, minio, fatal):
    job = new_job(out, "checkpoint.every_steps=4", recipe=(*RECIPE, "ballast_mib=40"))
    node, requests, lock, killed = job.add_node(), itertools.count(), threading.Lock(), threading.Event()

    def kill(exchange):
        """Exactly `fatal` requests of the second save reach the store."""
        if not exchange.writes_checkpoint or "/0000000004-" in exchange.path:
            return None
        with lock:
            number = next(requests)
            if number < fatal:
                exchange.forward()
            if number + 1 >= fatal:
                node.kill()
                killed.set()
                return RESET
        return None

    proxy.rule = kill
    assert killed.wait(120)
    proxy.rule = lambda exchange: None
    durable = job.summary()["step"]
    assert (durable > 4) == (fatal == REQUESTS_OF_AN_UPLOAD)
    job.add_node("checkpoint.every_steps=0")
    summary = job.finish(may_redo=True)
    assert summary["attempts"][1]["start_step"] == durable
    assert summary["damaged_checkpoints"] == []
    assert all(entry.info for entry in Run(out).checkpoints.entries())
    assert minio.unfinished_uploads(out) == []


@chaos
def test_a_changed_byte_is_reported_and_each_file_is_read_by_one_rank(new_job, out, proxy):
    job = new_job(out, "checkpoint.every_steps=10")
    job.switch("slow").unlink()
    assert job.add_node("train.stop_at=20", "checkpoint.keep_steps=[10]").exit_code() == 0
    run = Run(out)
    newest, before = run.checkpoints.good()
    key = newest.folder + next(file.name for file in newest.files if file.group == "optimizer")
    content = bytearray(run.store.read(key))
    content[-1] ^= 1
    run.store.write(key, bytes(content))

    proxy.seen.clear()
    # With fewer, the damaged checkpoint could be pruned before it is looked for.
    job = new_job(out, "checkpoint.keep_last=100")
    job.add_node(procs=3)
    job.wait_until_training(3)
    reads = [path.rpartition("/")[2] for method, path in proxy.seen if method == "GET" and before.folder in path]
    assert sorted(name for name in reads if name.endswith(".safetensors")) == [file.name for file in before.files]
    assert "The checkpoint of step 20 is damaged" in job.nodes[0].output
    assert "DAMAGED" in genk8s("inspect", out).stdout
    assert job.finish(may_redo=True)["attempts"][1]["start_step"] == 10


def test_a_full_store_is_loud_and_training_goes_on(new_job, out, proxy):
    invoke("--help")  # The job gives up on a store that stays full, so the command is loaded beforehand.
    full = refusal(507, "XMinioStorageFull")
    proxy.rule = lambda exchange: full if exchange.writes_checkpoint and "/optimizer-" in exchange.path else None
    job = new_job(out, "checkpoint.every_steps=3", "checkpoint.retry_seconds=0.3", "metrics.port=0")
    node = job.add_node(procs=2)
    job.wait_for_output("CHECKPOINT OF STEP 3 FAILED")
    wait_for(lambda: job.summary()["checkpoint_failures"], "the record")
    assert "XMinioStorageFull" in invoke("inspect", out).stdout
    assert node.metrics()["genk8s_checkpoint_failures_total"][0].value >= 1
    assert job.summary()["step"] is None
    proxy.rule = lambda exchange: None
    summary = job.finish()
    assert (causes(summary), summary["checkpoint_error"]) == (["finished"], None)


def test_a_run_cannot_succeed_without_its_final_checkpoint(new_job, out, proxy):
    proxy.rule = lambda exchange: refusal(503, "SlowDown") if exchange.writes_checkpoint else None
    job = new_job(out, "checkpoint.retry_seconds=0", "train.steps=2", "recovery.max_failures=2")
    assert job.add_node(procs=2).exit_code() == 2
    summary = job.summary()
    assert (summary["state"], summary["step"]) == ("failed", None)
    assert "checkpoint of step 2 could not be stored" in summary["error"]["message"]
    assert causes(summary) == ["error"]


def test_a_job_that_may_not_save_gives_up_at_its_first_save(new_job, out, proxy):
    proxy.rule = lambda exchange: refusal(403, "AccessDenied") if exchange.writes_checkpoint else None
    job = new_job(out, "checkpoint.retry_seconds=0.3", "checkpoint.every_steps=2")
    assert job.add_node(procs=2).exit_code() == 2
    assert (causes(job.summary()), job.step < 30) == (["error"], True)


@pytest.mark.parametrize("event", ["kill", pytest.param("crash", marks=chaos), pytest.param("preempt", marks=chaos)])
def test_a_job_recovers_while_the_store_is_down_and_its_record_is_completed_later(new_job, out, proxy, event):
    job = new_job(out, "checkpoint.retry_seconds=0", nodes="1:2")
    job.add_node("--grace", "2", procs=2), job.add_node("--grace", "2", procs=2)
    leader = job.wait_until_training(4).leader
    proxy.rule = lambda exchange: refusal(503, "SlowDown")
    job.wait_for_steps(2)
    {"kill": leader.kill, "crash": lambda: job.fire("segfault-0"), "preempt": leader.terminate}[event]()
    job.wait_until_training(4 if event == "crash" else 2)
    if event == "preempt":
        leader.exit_code()
    proxy.rule = lambda exchange: None
    summary = job.finish()
    cause = {"kill": "node_lost", "crash": "crash", "preempt": "preempted"}[event]
    assert causes(summary)[-2:] == [cause, "finished"]
    logged = {step for group in job.logged().values() for step in group.steps}
    assert logged <= {row["step"] for row in Run(out).history()}


@chaos
def test_groups_that_come_and_go_in_one_outage_are_recorded_as_one_attempt(new_job, out, proxy):
    job = new_job(out, "checkpoint.retry_seconds=0", nodes="1:3")
    job.add_nodes(3)
    leader = job.wait_until_training(3).leader
    proxy.rule = lambda exchange: refusal(503, "SlowDown")
    for size in (2, 1):
        leader.kill()
        leader = job.wait_until_training(size).leader
    proxy.rule = lambda exchange: None
    *_, before, after = job.finish()["attempts"]
    assert (before["world_size"], after["world_size"], before["end_step"]) == (3, 1, after["start_step"])
    logged = {step for group in job.logged().values() for step in group.steps}
    assert logged <= {row["step"] for row in Run(out).history()}


@pytest.mark.parametrize("event", ["kill", pytest.param("preempt", marks=chaos)])
def test_a_job_below_its_least_size_keeps_its_steps_until_the_store_is_back(new_job, out, proxy, event):
    job = new_job(out, "checkpoint.retry_seconds=0", "checkpoint.keep_steps=[2]", nodes="2")
    nodes = [job.add_node("--grace", "2") for _ in range(2)]
    job.wait_until_training(2)
    wait_for(lambda: job.summary()["step"], "a checkpoint")
    proxy.rule = lambda exchange: refusal(503, "SlowDown") if exchange.writes_checkpoint else None
    job.wait_for_steps(2)
    {"kill": nodes[1].kill, "preempt": nodes[1].terminate}[event]()
    job.wait_for_output("until the store takes it")
    nodes[1].exit_code()
    proxy.rule = lambda exchange: None
    job.wait_for_output("the last that was finished")
    wait_for(lambda: job.summary()["checkpoint_failures"], "the record of the failed saves")
    nodes[0].kill()
    job.add_nodes(2)
    assert job.finish()["attempts"][-1]["start_step"] > 2


@chaos
def test_a_milestone_whose_upload_is_broken_off_is_made_up_for(new_job, out, proxy):
    uploading, may_go_on = threading.Event(), threading.Event()

    def hold(exchange):
        if exchange.writes_checkpoint and "/0000000006-" in exchange.path:
            uploading.set()
            may_go_on.wait(120)

    proxy.rule = hold
    job = new_job(out, "checkpoint.keep_steps=[6]", "checkpoint.keep_last=1", nodes="2")
    node = job.add_node()
    job.add_node()
    assert uploading.wait(120)
    job.wait_for_steps(2)
    node.workers()[0].kill()
    job.wait_for_output("is kept in its place")
    may_go_on.set()
    kept, last = (checkpoint["step"] for checkpoint in job.finish()["checkpoints"])
    assert (6 < kept < 30, last) == (True, 300)


@chaos
def test_a_full_disk(new_job, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("Mounting a small disk needs root.")
    try:
        job = new_job(disk / "run", "checkpoint.every_steps=3")
        job.add_node(procs=2)
        job.wait_for_output("Saved step 3")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(9 * 2**20))
        job.wait_for_output("FAILED. Cannot write")
        assert job.summary()["step"] >= 3
        (disk / "filler").unlink()
        assert job.finish()["checkpoint_failures"] >= 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_job_is_refused_a_live_run_and_fences_off_one_that_it_took_for_dead(new_job, out, tmp_path, monkeypatch):
    earlier = new_job(out, "checkpoint.every_steps=2", "checkpoint.keep_last=1000")
    node = earlier.add_node()
    earlier.wait_for_output("Saved step 2")
    refused = new_job(out).add_node()
    assert (refused.exit_code(), "is training" in refused.output) == (2, True)

    # To another machine, a job that has been frozen for long looks dead.
    node.signal_all(signal.SIGSTOP)
    store = Run(out).store
    for key in store.sizes("leases/"):
        store.write_json(key, store.read_json(key) | {"time": 0})
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    later = new_job(out, "checkpoint.every_steps=0")
    later.add_node()
    later.wait_until_training(1)
    node.signal_all(signal.SIGCONT)
    assert node.exit_code() == 2
    assert "Another job has taken over" in node.output
    summary = later.finish(may_redo=True)
    assert causes(summary) == ["superseded", "finished"]
    earlier_steps = [checkpoint["step"] for checkpoint in summary["checkpoints"] if checkpoint["attempt"] == 1]
    assert max(earlier_steps) == summary["attempts"][1]["start_step"]


def test_a_store_that_refuses_the_job_between_two_attempts_is_waited_for(new_job, out, proxy):
    job = new_job(out, "checkpoint.retry_seconds=0")
    job.add_node()
    job.wait_until_training(1)
    proxy.rule = lambda exchange: refusal(403, "AccessDenied") if "000002/claim" in exchange.path else None
    job.fire("raise-0")
    wait_for(lambda: job.nodes[0].output.count("refused the credentials") >= 6, "several failed claims")
    proxy.rule = lambda exchange: None
    assert causes(job.finish(may_redo=True)) == ["error", "finished"]
