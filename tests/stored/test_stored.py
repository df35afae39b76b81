"""What each format version stored must open and resume in every later release. Add fixtures; never change one."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from genk8s_trainers.data import PreparedData
from genk8s_trainers.families.randar.text import KeptCaptions
from genk8s_trainers.inference.import_export import exported
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.data.preparing import contents
from tests.support.numbered import NUMBERED
from tests.support.training import train

FOLDER = Path(__file__).parent


def test_a_run_of_version_1_opens_samples_and_resumes(tmp_path):
    run = Run(str(shutil.copytree(FOLDER / "run-v1", tmp_path / "run")))
    summary = summarize(run)
    assert (summary["state"], summary["step"], summary["weights_sha256"][:12]) == ("stopped", 20, "ebc2f87c8864")
    assert any("step 20/20" in line for line in run.logs(0))
    trained = load_trained(run)
    assert "grid.png" in dict(trained.task.sample(trained.model.requires_grad_(False), 2))

    state = train(run.url, "ema.decay=0.9", family="randar", preset="tiny").training.state
    losses = {row["step"]: row["loss"] for row in run.history()}
    assert list(losses) == list(range(5, 41, 5))
    assert losses[25] < losses[10]
    assert state.groups["optimizer"]["output.weight.step"] == 40


def test_prepared_data_of_version_1_open_and_train(tmp_path):
    data = PreparedData(str(FOLDER / "data-v1"))
    records = [*data.train.read(range(18)), *data.held_out.read(range(2))]
    assert sorted(int(record["label"]) for record in records) == sorted([0, 1, 2, 3] * 5)
    assert {record["pixels"].shape for record in records} == {(8, 8, 3)}
    training = train(tmp_path, f"data.path={FOLDER / 'data-v1'}", "train.steps=2", family="vq", preset="tiny").training
    assert len(training.dataset) == 18


def test_prepared_data_of_version_2_open_with_their_compressed_images():
    records = PreparedData(str(FOLDER / "data-v2")).train
    assert contents(records) == [(200, 1), (40, 0), (0, 0), (160, 1), (80, 0), (120, 1)]
    assert [record["pixels"].shape for record in records.scan()] == [(4, 4, 3), *[(150, 188, 3)] * 5]
    assert records.shuffled_items == 6


def test_a_run_that_prepared_its_data_in_version_1_does_so_again_and_keeps_its_order(tmp_path, caplog):
    run = shutil.copytree(FOLDER / "raw-data-run-v2", tmp_path / "run")
    resumed = train(run, family=NUMBERED).training
    assert (resumed.restored.step, resumed.origin.block) == (10, 0)
    assert "data.shuffle" not in caplog.text
    whole = train(tmp_path / "whole", "data.path=/dev/null", "data.shuffle=false", family=NUMBERED).training
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
    assert train(tmp_path / "new", "data.path=/dev/null", "train.steps=1", family=NUMBERED).training.origin.block


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_with_frozen_random_weights_keeps_them_under_another_seed(tmp_path, version):
    run = Run(str(shutil.copytree(FOLDER / f"toy-run-v{version}", tmp_path / "run")))
    summary = summarize(run)
    assert (summary["state"], summary["step"], summary["settings"]["train.seed"]) == ("stopped", 10, 3)
    drawn = train(tmp_path / "fresh", "train.seed=3", "train.steps=1").training.model.frozen.weight
    assert load_trained(run, None, ["train.seed=4"]).model.frozen.weight.equal(drawn)
    assert safetensors.torch.load(exported(load_trained(run)))["frozen.weight"].equal(drawn)
    training = train(run.url, "train.seed=4").training
    assert (training.restored.step, training.config.optim.lr) == (10, 0.02)
    assert load_trained(run).model.frozen.weight.equal(drawn)


def test_the_best_checkpoint_and_the_scores_of_a_stored_run_stand_when_it_trains_on(tmp_path):
    run = Run(str(shutil.copytree(FOLDER / "best-run-v2", tmp_path / "run")))
    before = summarize(run)
    train(run.url, "train.stop_at=8")
    after = summarize(Run(run.url))
    assert (after["best"], after["earlier_best"], load_trained(run, "best").step) == (before["best"], [], 2)
    assert [(report["step"], list(report["scores"])) for report in after["evaluations"]] == [(2, ["loss", "error"])]


def test_a_run_with_phases_and_its_own_optimisers_resumes(tmp_path):
    family = f"{FOLDER.parent}/engine/own_families.py:Phased"
    resumed = train(shutil.copytree(FOLDER / "phases-run-v2", tmp_path / "run"), family=family).training
    assert resumed.restored.step == 6
    whole = train(tmp_path / "whole", family=family).training
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())


def test_the_captions_in_a_checkpoint_of_version_1_open():
    stored = torch.frombuffer(bytearray((FOLDER / "captions-v1.json").read_bytes()), dtype=torch.uint8)
    assert KeptCaptions.of({"captions": stored}).captions == ["a red seven", "été"]
