"""`genk8s drill --local`, on sound and on broken parts."""

import dataclasses
import os
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from genk8s.drill.conduct import conduct
from genk8s.drill.local import LocalSite
from genk8s.drill.plan import Plan
from genk8s_trainers.store import open_store
from tests.support.drill import BROKEN, assert_failed, assert_passed, rows_of
from tests.support.programs import assert_refused, genk8s, program, wait_for
from tests.support.proxy import refusal

DRILL = ["drill", "--local", "--json", "--timeout", "180"]


@pytest.fixture(autouse=True)
def scratch(monkeypatch):
    """The drill's home, cache and temporary folder, in which it must leave no file and no process."""
    # Pytest's own folders have names that are too long for the fork server's socket.
    with tempfile.TemporaryDirectory() as name:
        (kept := Path(name, "kept")).write_text("the user's")
        for variable in ("TMPDIR", "HOME", "GENK8S_CACHE"):
            monkeypatch.setenv(variable, name)
        monkeypatch.setattr(tempfile, "tempdir", name)
        monkeypatch.chdir(name)
        yield Path(name)
        assert list(Path(name).iterdir()) == [kept]
        wait_for(lambda: not processes_in(name), "the drill's processes to end", 30)


def processes_in(folder):
    found = psutil.process_iter(["environ"])
    return [each for each in found if (each.info["environ"] or {}).get("TMPDIR", "").startswith(f"{folder}/")]


def broken(part):
    return os.environ | {"PYTHONPATH": str(BROKEN), "BROKEN_PART": part}


def test_it_passes(tmp_path):
    (theirs := tmp_path / "run.json").write_text("{}")
    rows = assert_passed(genk8s(*DRILL, "--out", tmp_path, check=False), "driver")
    assert "Gloo over TCP" in rows["network"]["message"]
    assert list(tmp_path.iterdir()) == [theirs]


@pytest.mark.chaos
def test_it_passes_with_one_node():
    assert_passed(genk8s(*DRILL, "--nodes", "1", check=False), "driver", "shrink", "grow")


@pytest.mark.chaos
def test_a_lone_worker_may_go_back_to_its_last_save(monkeypatch):
    """As with --nodes 1 --gpus 1."""
    monkeypatch.setattr(Plan, "procs", 1)
    report = conduct(LocalSite(Plan(1, 0, 180), None))
    assert report.has_passed, report.as_table()
    assert "It was the only one" in report.checks["kill a worker"].message
    assert report.checks["network"].result == "skipped"


@pytest.mark.chaos
def test_a_disturbance_that_does_not_happen_fails():
    class Idle(LocalSite):
        def delete_member(self):
            self.plan = dataclasses.replace(self.plan, timeout=2)
            return "0"

    outcome = conduct(Idle(Plan(1, 0, 180), None)).checks["delete a node"]
    assert outcome.result == "failed"
    assert outcome.message.startswith("The disturbance did not reach the job within 2s. The log says: ")


@pytest.mark.chaos
def test_it_finds_a_node_that_computes_wrongly():
    result = genk8s(*DRILL, "--nodes", "1", check=False, env=broken("arithmetic"))
    assert_failed(result, "nodes", "multiplies matrices wrongly")


@pytest.mark.chaos
def test_it_finds_steps_that_are_lost():
    result = genk8s(*DRILL, "--nodes", "1", check=False, env=broken("memory"))
    rows = assert_failed(result, "kill a worker", "had to be trained again")
    assert rows["same weights"]["result"] == "not run"


@pytest.mark.chaos
def test_it_finds_a_resume_that_changes_the_weights():
    assert_failed(genk8s(*DRILL, "--nodes", "1", check=False, env=broken("optimizer")), "same weights", "SHA-256")


@pytest.mark.chaos
def test_it_finds_missing_gpus():
    result = genk8s(*DRILL, "--nodes", "1", "--gpus", "1", check=False, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert_failed(result, "driver", "should have 1 GPU, and torch finds 0")


def test_it_finds_a_missing_bucket(bucket):
    assert_failed(genk8s(*DRILL, "--out", "s3://no-such-bucket", check=False), "store", "There is no bucket")


@pytest.mark.chaos
def test_it_finds_a_bucket_that_refuses_checkpoints(bucket, proxy):
    open_store(bucket).write("theirs", b"kept")
    proxy.rule = lambda exchange: refusal(400, "EntityTooLarge") if exchange.writes_checkpoint else None
    assert_failed(genk8s(*DRILL, "--nodes", "1", "--out", bucket, check=False), "store", "EntityTooLarge")
    assert list(open_store(bucket).sizes()) == ["theirs"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_although_nobody_reads_the_remarks(scratch, number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # `nohup` would hand down a SIGHUP that is ignored.
    with subprocess.Popen(
        [program("genk8s"), *DRILL], preexec_fn=lambda: signal.signal(number, signal.SIG_DFL), **pipes
    ) as drill:
        wait_for(lambda: len(processes_in(scratch)) >= 3, "the nodes", pause=0.2)
        drill.stderr.close()
        drill.send_signal(number)
        rows = rows_of(drill.stdout.read())
    assert drill.returncode == 130
    assert (rows["same weights"]["result"], rows["clean up"]["result"]) == ("not run", "ok")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--local", "--node-selector", "a=b"], "--node-selector is for a cluster"),
        (["--local", "--out", "missing"], "There is no folder missing"),
        (["--local", "--nodes", "1000", "--gpus", "64"], "Lower --nodes"),
        (["--toleration", "a b"], "--toleration cannot be"),
        ([], "There is no kubeconfig"),
    ],
)
def test_a_mistake_is_refused(flags, words):
    assert_refused(genk8s("drill", *flags, check=False), words)
