import pytest

from genk8s_trainers.distributed import torch_setup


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
    monkeypatch.setattr(torch_setup, "usable_cores", lambda: 96)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert torch_setup._threads(2) == threads
