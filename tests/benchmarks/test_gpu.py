"""The program behind `make test-gpu`, on the CPU."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.gpu import __main__ as program
from benchmarks.gpu.made_up import made_up_settings
from benchmarks.gpu.measuring import Row, measure
from genk8s_trainers.family import family_names, find_family
from tests.support.programs import ROOT

SHAPES = {
    "ebm": {"pixels": [2, 64, 64, 3], "label": [2, 1]},
    "flowsr": {"pixels": [2, 256, 256, 3]},
    "jump": {"x": [2, 3, 32, 32]},
    "mira": {"source": [2, 128, 128, 3], "targets": [2, 4, 128, 128, 4]},
    "randar": {"codes": [2, 256], "labels": [2]},
    "vq": {"pixels": [2, 256, 256, 3]},
}


def table(file):
    return [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in file.read_text().splitlines()[4:] if "|" in line
    ]


@pytest.mark.parametrize("name", family_names())
def test_a_main_preset_builds_its_batch_and_model_from_made_up_inputs(name, tmp_path):
    family = find_family(name)
    config = family.resolve(family.main_preset, None, made_up_settings(family, family.main_preset, tmp_path))
    assert config.train.global_batch == config.train.micro_batch
    task = family.load_task()(config, family.load_task().derive(config))
    batch = task.load_data().batch(np.arange(2), np.random.default_rng(0))
    assert {key: list(batch[key].shape) for key in SHAPES[name]} == SHAPES[name]
    # Weights that are never filled take no time, but a pretrained encoder needs real ones to be loaded into.
    with torch.device("cpu" if name == "mira" else "meta"):
        assert sum(parameter.numel() for parameter in task.build_model().parameters()) > 5e7


@pytest.mark.parametrize("name", family_names())
def test_a_tiny_preset_is_measured(name, tmp_path):
    settings = [*made_up_settings(find_family(name), "tiny", tmp_path), "train.device=cpu", "train.global_batch=2"]
    row = measure(Row(name, "tiny", compile=False, channels_last=True), settings, seconds=0)
    assert row.step_seconds > 0 and row.flops_per_step > 0
    assert row.has_convolutions == (name not in ("jump", "randar"))


def test_each_preset_comes_first_as_it_is_and_compiled_last():
    rows = program.planned_rows({"randar": "randar_l_0.3b_llamagen", "vq": "vq16"})
    assert [(row.family, row.channels_last) for row in rows[:2]] == [("randar", False), ("vq", True)]
    assert [row.compile for row in rows] == [False] * 4 + [True] * 4
    assert len({(row.family, row.compile, row.channels_last) for row in rows}) == 8


def test_the_table_holds_figures_and_failures_and_says_what_is_left_out(tmp_path):
    out = tmp_path / "table.md"
    # vq has no such setting, so its rows fail. Compiling is turned off, because it would take a minute.
    words = ["model.n_layer=2", "--only", "randar", "vq", "--preset", "tiny", "--device", "cpu", "--row-seconds", "0"]
    command = [sys.executable, "-m", "benchmarks.gpu", *words, "--out", out]
    environment = os.environ | {"TORCHDYNAMO_DISABLE": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "4 of 8 rows have no figures" in result.stderr, result.stderr
    assert out.read_text() in result.stdout
    rows = table(out)
    assert [row[2:4] for row in rows] == [["off", "off"], ["off", "on"], ["on", "off"], ["on", "on"]] * 2
    assert [(row[5][-2:], row[-1]) for row in rows[:4]] == [("ms", ""), ("", "left out: no convolutions")] * 2
    assert all(row[-1].startswith("failed") and "n_layer" in row[-1] for row in rows[4:])


def test_a_row_that_is_under_way_is_stopped_at_the_deadline(tmp_path):
    out = tmp_path / "table.md"
    endless = ["train.global_batch=4096", "train.micro_batch=4", "--row-seconds", "1e6"]
    words = [*endless, "--only", "vq", "--preset", "tiny", "--device", "cpu", "--budget", "5", "--out", out]
    # A process that outlived the program would hold its output open, and this would time out.
    command = [sys.executable, "-m", "benchmarks.gpu", *words]
    assert subprocess.run(command, cwd=ROOT, capture_output=True, timeout=120).returncode == 1
    assert [row[-1] for row in table(out)] == ["left out: no time"] * 4
    assert 'Time ran out for 4 of 4 rows. Add ONLY="vq"' in out.read_text()


@pytest.mark.parametrize(("ending", "failure"), [("passed", None), ("failed", "The tests failed.")])
def test_a_full_table_passes_only_if_the_tests_did(tmp_path, monkeypatch, ending, failure):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(program, "run_tests", lambda seconds: ending)
    figures = {"batch": 8, "step_seconds": 0.25, "flops_per_step": 1e12, "mfu": 0.5, "peak_bytes": 2e9}
    monkeypatch.setattr(program, "measure_apart", lambda row, *_: dataclasses.replace(row, **figures))
    assert program.main(["--preset", "tiny", "--out", str(out := tmp_path / "table.md")]) == failure
    assert [row[4:] for row in table(out)] == [["8", "250.0 ms", "4", "50.0%", "2.0 GB", ""]] * 4 * len(family_names())


@pytest.mark.parametrize(
    ("body", "seconds", "ending"),
    [("assert 1", 300, "passed"), ("assert 0", 300, "failed"), ("time.sleep(600)", 1, "did not finish in 1 s")],
)
def test_the_ending_of_the_tests_is_reported(tmp_path, body, seconds, ending):
    (tmp_path / "test_one.py").write_text(f"import time\n\ndef test_one():\n    {body}\n")
    assert program.run_tests(seconds, [tmp_path, "--numprocesses", "0", "--dist", "no"]) == ending


def test_it_fails_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "This needs a GPU" in program.main([])
