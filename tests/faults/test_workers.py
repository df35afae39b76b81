"""Workers that raise, crash and hang."""

import re
import signal
import time

import psutil
import pytest

from genk8s_trainers.runs import Run
from tests.support.job import causes
from tests.support.programs import genk8s, wait_for


def test_an_exception_a_segfault_and_a_hang_are_recorded_and_survived(new_job, out):
    job = new_job(out, "recovery.hang_seconds=5")
    job.add_node(procs=2)
    for fault in ("raise-1", "segfault-0", "hang-1"):
        job.wait_until_training(2)
        job.fire(fault)
    job.wait_until_training(2)
    summary = job.finish()
    assert causes(summary) == ["error", "crash", "hang", "finished"]
    raised, crashed, hung = (attempt["error"] for attempt in summary["attempts"][:3])
    assert raised["rank"] == 1
    assert re.fullmatch(r"ZeroDivisionError: the toy was told to <fail> \(\S+/toy\.py, line \d+\)", raised["message"])
    assert raised["step"] == summary["attempts"][1]["start_step"]
    assert "in forward" in raised["traceback"]
    assert crashed["rank"] == 0
    assert "Segmentation fault" in crashed["message"]
    assert "in forward" in crashed["traceback"]
    assert hung["rank"] == 1
    assert "stuck_in_forward" in hung["traceback"]
    assert summary["error"] == raised
    assert any("ZeroDivisionError" in line for line in Run(out).logs(rank=1))
    assert f"First error, rank 1, step {raised['step']}: ZeroDivisionError" in genk8s("inspect", out).stdout


def test_a_run_that_keeps_failing_ends_on_every_node(new_job, out):
    job = new_job(out, nodes="2")
    job.switch("raise-always").touch()
    nodes = job.add_nodes(2)
    assert [node.exit_code() for node in nodes] == [2, 2]
    assert job.rendezvous.exit_code() == 0
    summary = job.summary()
    assert (summary["state"], causes(summary)) == ("failed", ["error"] * 3)
    assert all("failed 3 times" in node.output and "ZeroDivisionError" in node.output for node in nodes)
    assert job.add_node().exit_code() == 2
    assert len(job.summary()["attempts"]) == 3


def test_a_long_preview_is_not_a_hang(new_job, out):
    job = new_job(out, "recovery.hang_seconds=2", "preview.every_steps=300")
    job.switch("hold-preview").touch()
    job.switch("slow").unlink()
    job.add_node(procs=2)
    wait_for(job.switch("in-preview").exists, "the preview")
    time.sleep(8)
    job.switch("hold-preview").rename(job.switch("slow"))
    assert causes(job.finish()) == ["finished"]
    assert list(Run(out).previews()) == [300]


@pytest.mark.chaos
def test_a_stopped_worker_is_named(new_job, out):
    job = new_job(out, "recovery.hang_seconds=4")
    node = job.add_node(procs=2)
    job.wait_until_training(2)
    node.workers()[1].send_signal(signal.SIGSTOP)
    job.wait_until_training(2)
    summary = job.finish()
    assert causes(summary) == ["hang", "finished"]
    assert summary["error"]["rank"] == 1


def test_a_worker_that_freezes_in_its_first_step_is_named(new_job, out):
    job = new_job(out, "recovery.hang_seconds=4")
    job.switch("freeze-1").touch()
    job.add_node(procs=2)
    summary = job.finish()
    assert causes(summary) == ["hang", "finished"]
    assert summary["error"]["rank"] == 1
    assert "its process does not answer" in summary["error"]["message"]


@pytest.mark.chaos
def test_workers_do_not_outlive_their_launcher(new_job, out):
    job = new_job(out)
    node = job.add_node(procs=2)
    job.wait_until_training(2)
    workers = node.workers()
    node.popen.kill()
    assert len(workers) == 2
    assert psutil.wait_procs(workers, 30)[1] == []


def test_a_stuck_data_loader_does_not_outlive_its_worker(new_job, out):
    job = new_job(out, "data.workers=1")
    node = job.add_node()
    job.wait_until_training(1)
    job.switch("hold-loader").touch()
    wait_for(job.switch("in-loader").exists, "the loader to be stuck")
    (worker,) = node.workers()
    (loader,) = worker.children()
    worker.kill()
    wait_for(lambda: not loader.is_running() or loader.status() == psutil.STATUS_ZOMBIE, "the loader's end", 30)


def test_a_network_that_cannot_be_set_up_is_an_error_and_not_a_lost_node(new_job, out, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "nosuch0")
    job = new_job(out, "recovery.max_failures=1")
    assert job.add_node(procs=2).exit_code() == 2
    assert "nosuch0" in job.summary()["error"]["message"]
