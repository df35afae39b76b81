import json
import subprocess
import sys

import pytest
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inference.load import create_run, load_trained
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.programs import genk8s, program
from tests.support.toy import SWITCHES_VARIABLE
from tests.support.training import TOY, train, undisturbed_weights, weights_of


@pytest.mark.parametrize(
    "recipe",
    [(), ("train.exact=true",), ("train.precision=bf16",), ("train.precision=fp16", "optim.name=radam")],
    ids=str,
)
def test_a_resume_is_bit_identical_whatever_else_goes_on(tmp_path, recipe):
    train(tmp_path, *recipe, "train.stop_at=7", "preview.every_steps=2", "eval.every_steps=3")
    assert summarize(Run(str(tmp_path)))["state"] == "stopped"
    train(tmp_path, *recipe, "data.workers=1", "log.every_steps=4")
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)
    assert weights_of(tmp_path) != undisturbed_weights(*recipe, "train.seed=1")


def test_a_resume_on_three_ranks_is_bit_identical_without_exact_mode(tmp_path):
    # On three ranks the order of a sum depends on where a value lies in DDP's bucket.
    options = ["--procs", 3, "width=500", "train.steps=6"]
    genk8s("run", TOY, "--out", tmp_path, *options, "checkpoint.keep_steps=3")
    genk8s("fork", tmp_path, "--step", 3, "--out", tmp_path / "fork")
    genk8s("run", TOY, "--out", tmp_path / "fork", "--procs", 3)
    assert weights_of(tmp_path / "fork") == weights_of(tmp_path)
    assert Run(str(tmp_path / "fork")).history()[0]["step"] == 4


def test_under_torchrun_ranks_log_the_loss_of_the_whole_batch(tmp_path):
    command = [program("torchrun"), "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += ["--local-addr=127.0.0.1", "-m", "genk8s_trainers", TOY, "--out", tmp_path / "two"]
    subprocess.run(command, check=True)
    train(tmp_path / "one")
    one, two = (Run(str(tmp_path / name)).history() for name in ("one", "two"))
    for key in ("loss", "error", "grad_norm", "lr"):
        assert [row[key] for row in two] == pytest.approx([row[key] for row in one], rel=1e-3)
    assert summarize(Run(str(tmp_path / "two")))["state"] == "finished"


def test_a_worker_alone_refuses_a_mistake_like_the_command(tmp_path):
    result = subprocess.run([sys.executable, "-m", "genk8s_trainers", "randar", "--pre", "x"], capture_output=True)
    assert (result.returncode, result.stderr.count(b"\n")) == (2, 1)


def test_a_finished_run_stays_as_it_is_and_can_be_extended(tmp_path):
    recipe = ("schedule.name=constant", "train.steps=200")
    for _ in range(2):
        train(tmp_path, "schedule.name=constant")
        assert [manifest.step for manifest in Run(str(tmp_path)).checkpoints.good()] == [30]
    train(tmp_path, *recipe)
    losses = [row["loss"] for row in Run(str(tmp_path)).history()]
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)
    assert len(losses) == 200
    assert sum(losses[-20:]) < 0.8 * sum(losses[:20])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (["width=8", "optim.name=sgd"], r"optim.name \(adamw, now sgd\), width \(16, now 8\)"),
        (["train.micro_batch=2"], "train.micro_batch"),
        (["points=99"], "data.allow_change"),
    ],
)
def test_a_resume_that_would_not_be_the_same_run_is_refused(tmp_path, changes, words):
    train(tmp_path, "train.exact=true", "train.stop_at=3")
    with pytest.raises(UserError, match=words):
        train(tmp_path, "train.exact=true", *changes)
    assert train(tmp_path, "points=99", "data.allow_change=true").training.restored.step == 3


def test_a_nonfinite_update_is_skipped_and_its_count_survives_a_resume(tmp_path, monkeypatch):
    monkeypatch.setenv(SWITCHES_VARIABLE, str(tmp_path))
    before = train(tmp_path / "run", "train.stop_at=5").training.model.state_dict()
    (tmp_path / "nan-always").touch()
    after = train(tmp_path / "run", "train.stop_at=7").training.model.state_dict()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    (tmp_path / "nan-always").unlink()
    train(tmp_path / "run")
    run = Run(str(tmp_path / "run"))
    assert summarize(run)["metrics"]["skipped_nonfinite"] == 2
    assert [row["step"] for row in run.history() if row["loss"] is None] == [6, 7]
    json.dumps(summarize(run), allow_nan=False)


def test_a_stored_model_is_the_average_unless_asked_otherwise(tmp_path):
    training = train(tmp_path).training
    averaged, raw = (load_trained(Run(str(tmp_path)), None, [f"sample.ema={use}"]).model for use in (True, False))
    torch.testing.assert_close(raw.state_dict(), training.model.state_dict())
    torch.testing.assert_close(averaged.layers[0].weight, training.ema.tensors["layers.0.weight"])


def test_given_weights_become_a_run_and_ones_that_do_not_fit_are_named(tmp_path):
    state, config = train(tmp_path / "source").training.state, find_family(TOY).resolve("demo")
    groups = state.groups
    create_run(Run(str(tmp_path / "good")), "toy", config, groups["model"], groups["derived"], state.frozen)
    training = train(tmp_path / "good", "train.stop_at=1").training
    # The first update has rate 0.
    torch.testing.assert_close(training.ema.tensors["layers.0.bias"], groups["model"]["layers.0.bias"])
    weights = groups["model"] | {"spare": torch.ones(1), "offset": torch.ones(2)}
    del weights["layers.0.bias"]
    create_run(Run(str(tmp_path / "bad")), "toy", config, weights, groups["derived"], state.frozen)
    with pytest.raises(UserError, match=r"missing: layers.0.bias; 1 extra: spare; 1 of another shape: offset"):
        train(tmp_path / "bad")
