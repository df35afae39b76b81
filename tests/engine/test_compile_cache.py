"""The run keeps what the real compiler has built."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from genk8s_trainers.config import Config
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.compile_cache import CompiledCode
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.runs import Run

FAMILY = """
import torch
from tests.support.toy import Points
from genk8s_trainers.engine.task import Task

class Model(torch.nn.Linear):
    def forward(self, inputs, targets):
        return (super().forward(inputs) - targets).square().mean()

class Line(Task):
    def load_data(self):
        return Points(64)

    def build_model(self):
        return Model(4, 1, bias=False)

    def sample(self, model, count):
        yield from ()
"""


def test_a_restart_on_a_bare_node_builds_no_kernel(tmp_path, monkeypatch):
    (tmp_path / "line.py").write_text(FAMILY)
    calls, compiler = tmp_path / "calls", tmp_path / "g++"
    compiler.write_text(f'#!/bin/sh\necho "$@" >>{calls}\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    # Probing the processor and precompiling headers would take longer than the kernels.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "1")
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")

    def kernels_built(node, stop_at):
        calls.write_text("")
        monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / node))
        command = [sys.executable, "-m", "genk8s_trainers.launcher", f"{tmp_path}/line.py:Line", "--preset", "demo"]
        settings = ["train.compile=true", "train.device=cpu", "metrics.port=null", f"train.stop_at={stop_at}"]
        subprocess.run([*command, "--out", tmp_path / "run", "--job-id", "one", *settings], check=True)
        assert Run(str(tmp_path / "run")).checkpoints.good()[0].step == stop_at
        # Or else the job would count as done.
        Run(str(tmp_path / "run")).store.delete(Run(str(tmp_path / "run")).store.sizes("jobs/"))
        return calls.read_text().count(".cpp")

    assert kernels_built("first", 2) > 0
    assert kernels_built("second", 4) == 0


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens the cache of a run whose job `a` has stored one kernel from the node `own`."""
    config, run = Config(), Run(str(tmp_path / "run"))
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, "")

    def start(job, node):
        monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / node))
        code = CompiledCode(run.store, job, World.alone(torch.device("cpu")), micro_batches_of(config.train, 0, 1))
        return code, code._folder / "kernel.so"

    code, kernel = start("a", "own")
    with code.reusing():
        kernel.write_text("built")
    kernel.unlink()
    return start


@pytest.mark.parametrize(("job", "node", "is_used"), [("a", "other", True), ("b", "own", True), ("b", "other", False)])
def test_compiled_code_is_used_only_by_its_own_job_or_machine(start, job, node, is_used):
    code, kernel = start(job, node)
    with code.reusing():
        assert kernel.exists() == is_used


def test_a_kill_while_unpacking_leaves_no_half_of_a_kernel(start, monkeypatch):
    def break_off(source, target):
        target.write(source.read(2))
        raise KeyboardInterrupt

    code, kernel = start("a", "other")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", break_off)
        with pytest.raises(KeyboardInterrupt), code.reusing():
            pass
    with start("a", "other")[0].reusing():
        assert kernel.read_text() == "built"
