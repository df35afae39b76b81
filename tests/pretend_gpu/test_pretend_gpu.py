"""The families on a device that says it is a GPU. CONTRIBUTING.md says what this cannot show."""

import fcntl
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from genk8s_trainers.family import family_names
from tests.pretend_gpu.cases import CASES, MISTAKES
from tests.support.programs import ROOT, program

pytestmark = pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="the pretend GPU takes CUDA's place, so it needs the CPU build of torch"
)

# Torch looks for its CUDA hooks only once, so the backend is loaded first.
_PROGRAM = "import ctypes; ctypes.CDLL('./backend.so'); from tests.pretend_gpu.running import main; main()"


def build_backend(folder):
    home = Path(torch.__file__).parent
    source, abi = Path(__file__).with_name("backend.cpp"), int(torch.compiled_with_cxx11_abi())
    compiling = ["-std=c++20", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}", f"-I{home}/include"]
    linking = [f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lc10", "-ltorch_cpu"]
    compiler = shutil.which("g++") or program("g++")
    subprocess.run([compiler, *compiling, source, *linking, "-o", folder / "backend.so"], check=True)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """One process runs all cases, even if xdist spreads these tests over several workers."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "pretend-gpu"
    folder.mkdir(exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "outcomes.json").exists():
            build_backend(folder)
            environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
            subprocess.run([sys.executable, "-c", _PROGRAM], cwd=folder, env=environment, check=True)
    return json.loads((folder / "outcomes.json").read_text())


def check(found):
    assert "error" not in found, found["error"]
    assert found["devices"] == ["cuda:0"]
    assert len(found["losses"]) == 2 and all(map(math.isfinite, found["losses"]))
    assert found["previews"]
    assert found["scores"] and all(map(math.isfinite, found["scores"].values()))
    assert found["samples"] and all(found["samples"])


def test_every_family_has_a_case():
    assert {case.family for case in CASES.values()} == set(family_names())


@pytest.mark.parametrize("name", CASES)
def test_a_family_trains_resumes_previews_scores_and_samples(outcomes, name):
    check(outcomes[name])


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if "train.exact=true" in case.settings])
def test_exact_mode_resumes_to_the_same_weights(outcomes, name):
    check(outcomes[name])
    resumed, undisturbed = outcomes[name]["weights"]
    assert resumed == undisturbed


@pytest.mark.parametrize("place", MISTAKES)
def test_a_planted_mistake_is_caught(outcomes, place):
    check(outcomes["planted-none"])
    with pytest.raises(AssertionError, match=MISTAKES[place]):
        check(outcomes[f"planted-{place}"])


def test_the_device_has_cudas_autocast_rules_and_events(outcomes):
    # The CPU's rules would leave the softmax in bfloat16.
    assert outcomes["basics"] == {"types": ["torch.bfloat16", "torch.float32"], "is_idle": True}


def test_make_test_gpu_reads_mfu_and_peak_memory_from_the_device(outcomes):
    row = outcomes["row"]
    assert "error" not in row, row["error"]
    assert row["peak_bytes"] == 2**30
    assert row["mfu"] == pytest.approx(row["flops_per_step"] / row["step_seconds"] / 312e12, abs=0, rel=1e-6)


def test_a_node_is_checked_and_checksums_are_taken_on_the_device(outcomes):
    sound, short, bad = outcomes["checks"]
    assert (sound["devices"], sound["driver"], sound["failure"]) == (["Pretend A100"], "580.1", None)
    assert ("should have 2 GPUs" in short["failure"], short["is_defective"]) == (True, False)
    assert ("its GPU 0 has bad memory" in bad["failure"], bad["is_defective"]) == (True, True)
    assert outcomes["checksums"] == [True, True]
