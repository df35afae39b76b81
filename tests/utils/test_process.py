import re
import sys

import pytest

from genk8s_trainers.utils import process
from tests.support.programs import genk8s


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, 48),
        ({"GENK8S_CORES": "8"}, 4),
        ({"GENK8S_CORES": "1"}, 1),
        ({"GENK8S_CORES": "8", "OMP_NUM_THREADS": "6"}, 6),
    ],
)
def test_two_processes_share_the_cores_that_their_pod_reserved(monkeypatch, variables, threads):
    monkeypatch.setattr(process, "usable_cores", lambda: 96)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert process.usable_threads(2) == threads


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU's OpenMP")
def test_openmp_starts_with_brief_spins_in_every_process_of_a_run(tmp_path, monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OMP_DISPLAY_ENV", "VERBOSE")
    result = genk8s("run", "jump", "--out", tmp_path / "run", "train.steps=1", "metrics.port=null")
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stdout + result.stderr)) == {"1000"}
