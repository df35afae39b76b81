"""A job that asked for GPUs never works on CPUs."""

import os
import subprocess
import sys

import pytest
import yaml

from genk8s_trainers.runs import Run
from tests.support.job import causes
from tests.support.programs import assert_refused, genk8s, invoke
from tests.support.training import TOY, train

OFFLINE = ("--dry-run", "--image", "example.test/i:1")


@pytest.fixture(autouse=True)
def _no_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GENK8S_NODE", "gpu-7")


@pytest.mark.parametrize(
    "work",
    [
        ["randar", "--kind", "job", "--out", "s3://bucket/run"],
        ["prepare", "vq", "s3://bucket/raw", "--out", "s3://bucket/data"],
        ["sample", "s3://bucket/run", "--family", "randar"],
        ["eval", "s3://bucket/run", "--family", "randar"],
    ],
    ids=lambda work: work[0],
)
def test_every_kind_of_pod_is_told_its_gpus(work):
    (job,) = (
        o for o in yaml.safe_load_all(invoke("submit", *work, "--gpus", 2, *OFFLINE).stdout) if o["kind"] == "Job"
    )
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    assert arguments[arguments.index("--gpus") + 1] == "2"


def test_gpus_that_would_stand_idle_are_refused():
    result = genk8s("submit", "randar", "train.device=cpu", "--gpus", 1, "--out", "s3://b/r", *OFFLINE, check=False)
    assert_refused(result, "train.device=cpu", "--gpus")


def test_a_node_without_its_gpus_is_named_and_the_others_go_on(new_job, tmp_path):
    job = new_job(tmp_path / "run", nodes="1:2")
    broken = job.add_node("--gpus", "1")
    assert broken.exit_code() == 128
    assert "Node gpu-7" in Run(job.out).latest_startup_failure(job.id).message
    assert not Run(job.out).exists()
    job.add_node()
    assert causes(job.finish()) == ["finished"]


def test_a_batch_pod_without_its_gpus_does_no_work_and_succeeds_once_others_have(tmp_path):
    train(tmp_path / "run", "train.steps=1")

    def pod(*options):
        command = [sys.executable, "-m", "genk8s_trainers.batch", "sample", tmp_path / "run", "--family", TOY]
        command += ["--job-id", "j", "--out", tmp_path / "samples", *options]
        return subprocess.run(command, env=os.environ, capture_output=True, text=True)

    broken = pod("--gpus", "1")
    assert (broken.returncode, (tmp_path / "samples").exists()) == (128, False)
    assert "Node gpu-7" in broken.stderr
    assert [pod().returncode, pod("--gpus", "1").returncode] == [0, 0]
