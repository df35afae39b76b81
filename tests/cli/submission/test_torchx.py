import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from torchx.schedulers import DEFAULT_SCHEDULER_MODULES, get_default_scheduler_name, get_scheduler_factories

from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.programs import ROOT, assert_refused, program


@pytest.fixture
def torchx(tmp_path):
    shutil.copy(ROOT / ".torchxconfig", tmp_path)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(tmp_path)}

    def run(*arguments):
        command = [program("torchx"), *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_the_built_in_schedulers_and_their_default_stay():
    assert {"genk8s", *DEFAULT_SCHEDULER_MODULES} <= set(get_scheduler_factories())
    assert get_default_scheduler_name().endswith("local_docker")


def test_our_component_is_listed_beside_the_built_in_ones(torchx):
    assert {"genk8s.train", "dist.ddp", "utils.echo"} <= set(torchx("builtins").split())


def test_torchx_run_renders_the_job(torchx):
    arguments = "--family randar --nodes 2:4 --gpus 8 --image a/b:1 --out s3://b/r --env A=1,B=2 train.steps=5"
    options = "kind=job,queue=q,node_selector=pool:gpu;zone:a,resources=rdma/ib:1"
    shown = torchx("run", "--dryrun", "-s", "genk8s", "-cfg", options, "genk8s.train", *arguments.split())
    request = shown.partition("SCHEDULER REQUEST")[2]
    for line in (
        "completions: 4",
        "kueue.x-k8s.io/queue-name: q",
        "- train.steps=5",
        "- name: B",
        "zone: a",
        "rdma/ib",
    ):
        assert line in request


def test_torchx_run_reports_a_mistake_plainly(tmp_path):
    command = [program("torchx"), "run", "-s", "genk8s", "genk8s.train", "--family", "randar", "train.step=1"]
    assert_refused(subprocess.run(command, cwd=tmp_path, capture_output=True, text=True), "train.steps")


def test_a_bare_torchx_run_trains_here(torchx, tmp_path):
    settings = ["--preset", "tiny", "train.steps=3", "metrics.port=null"]
    torchx("run", "dist.ddp", "-j", "1x2", "-m", "genk8s_trainers", "--", "randar", *settings)
    summary = summarize(Run(str(tmp_path / "runs/randar-tiny")))
    assert (summary["state"], summary["step"], summary["attempts"][0]["world_size"]) == ("finished", 3, 2)
