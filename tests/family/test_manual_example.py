"""The examples of docs/own-family.md, with the page's own commands."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from tests.support.programs import ROOT, genk8s, invoke

PAGE = (ROOT / "docs/own-family.md").read_text()
SHORTEST, UNDER_ACCELERATE, EXAMPLE, *_ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
FIRST_COMMAND, COMMANDS, *_ = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)


def test_the_shortest_example_learns_and_so_does_its_twin_under_accelerate(tmp_path, monkeypatch):
    (tmp_path / "denoiser.py").write_text(SHORTEST)
    (tmp_path / "twin.py").write_text(f"{UNDER_ACCELERATE}print(model(clean).item())")
    monkeypatch.chdir(tmp_path)
    assert "genk8s sample" not in genk8s(*shlex.split(FIRST_COMMAND)[1:], "metrics.port=null").stdout
    # The best linear denoiser has a loss of 1/13.
    assert list(Run("runs/denoiser").history())[-1]["loss"] < 0.09
    assert float(subprocess.check_output([sys.executable, "twin.py"])) < 0.11


def test_the_example_passes_the_check_and_learns_the_spiral(tmp_path, monkeypatch):
    assert len(EXAMPLE.splitlines()) < 80
    (tmp_path / "spiral.py").write_text(EXAMPLE)
    monkeypatch.chdir(tmp_path)
    check, run, sample, score = (shlex.split(line)[1:] for line in COMMANDS.splitlines())
    assert [line.split()[0] for line in invoke(*check).stdout.splitlines()] == ["ok"] * 7
    genk8s(*run, "metrics.port=null")
    invoke(*sample)
    assert "held-out loss" in invoke(*score).stdout

    points = np.loadtxt("samples/spiral/points.csv", delimiter=",", skiprows=1)
    angles = np.linspace(1, 9, 2000)
    spiral = np.stack([np.cos(angles), np.sin(angles)], 1) * angles[:, None] / 4
    gaps = np.linalg.norm(points[:, None] - spiral, axis=2)
    # Plain noise lies 0.4 from the spiral.
    assert len(points) == 1000 and np.median(gaps.min(1)) < 0.1
    assert gaps.min(0).max() < 0.2


@pytest.mark.parametrize(
    ("source", "name", "words"),
    [
        (EXAMPLE, "Spirl", "Did you mean 'Spiral'"),
        (EXAMPLE, "Flow", "neither a Task"),
        (EXAMPLE.replace("def build_model", "def build"), "Spiral", "lacks build_model"),
        (EXAMPLE.replace("Spiral(", "Randar("), "Randar", "installed family randar"),
        ("import nowhere_to_be_found", "Spiral", "imports nowhere_to_be_found"),
        ("x = 1\nx / 0", "Spiral", "line 2 with ZeroDivisionError"),
        ("def (", "Spiral", "SyntaxError.*line 1"),
    ],
    ids=range(7),
)
def test_a_mistake_in_the_file_is_named(source, name, words, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(UserError, match=words):
        find_family(f"{tmp_path}/mine.py:{name}")
