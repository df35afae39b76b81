"""A request to stop, at each awkward moment."""

import signal
import threading
import time

import pytest

from tests.support.job import RECIPE, causes
from tests.support.programs import program, wait_for
from tests.support.training import TOY


def test_sigterm_during_start_up_and_then_during_a_preview(new_job, out):
    job = new_job(out, "preview.every_steps=4", "recovery.max_failures=1")
    for place in ("startup", "preview"):
        job.switch(f"hold-{place}").touch()
        node = job.add_node(procs=2)
        wait_for(job.switch(f"in-{place}").exists, place)
        node.terminate()
        assert node.exit_code(30) == 143
        job.switch(f"hold-{place}").unlink()
    assert job.summary()["step"] == 4
    job.add_node("preview.every_steps=0")
    job.wait_until_training(1)
    assert causes(job.finish()) == ["preempted", "preempted", "finished"]


@pytest.mark.parametrize("save_seconds", [2, pytest.param(45, marks=pytest.mark.chaos)])
def test_sigterm_during_a_slow_upload(new_job, out, proxy, save_seconds):
    uploading = threading.Event()

    def slow(exchange):
        if exchange.writes_checkpoint and "/model-" in exchange.path:
            uploading.set()
            time.sleep(save_seconds)

    proxy.rule = slow
    job = new_job(out, "checkpoint.keep_steps=[3]")
    node = job.add_node("--grace", "120", procs=2)
    assert uploading.wait(120)
    job.wait_for_steps(2)
    node.terminate()
    assert node.exit_code(120) == 143
    assert [checkpoint["step"] for checkpoint in job.summary()["checkpoints"]] == [3, job.step]
    proxy.rule = lambda exchange: None
    job.add_node()
    assert causes(job.finish()) == ["preempted", "finished"]


def test_ctrl_c_saves_and_the_same_command_goes_on(new_job, tmp_path):
    job = new_job(tmp_path / "run")
    command = [program("genk8s"), "run", TOY, "--procs", "2", "--out", job.out, *RECIPE, "data.workers=1"]
    process = job.start(*command)
    job.wait_until_training(2)
    process.signal_all(signal.SIGINT)
    assert process.exit_code() == 1
    assert "Traceback" not in process.output
    assert job.summary()["step"] == job.step
    job.start(*command)
    assert causes(job.finish()) == ["preempted", "finished"]


def test_a_run_in_the_background_is_not_disturbed_by_its_terminal(new_job, tmp_path):
    job = new_job(tmp_path / "run")
    command = [program("genk8s"), "run", TOY, "--procs", "2", "--out", job.out, *RECIPE, "data.workers=1"]
    process = job.start("sh", "-c", 'trap "" INT HUP; exec "$@"', "sh", *command)
    job.wait_until_training(2)
    process.signal_all(signal.SIGINT)
    process.signal_all(signal.SIGHUP)
    job.wait_for_steps(2)
    assert causes(job.finish()) == ["finished"]
