"""A run keeps its settings, and refuses those that it would not train with."""

import json
import shutil

import pytest

from genk8s.report.page import render
from genk8s.terminal.run_summary import describe_run
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.programs import assert_refused, genk8s, invoke
from tests.support.training import TOY, train, undisturbed_weights, weights_of


def resolved(out, *overrides, preset=None, config_file=None):
    return resolve_run_spec(TOY, preset, config_file, overrides, out and str(out))


def test_a_resume_takes_the_runs_settings_then_the_file_then_the_overrides(tmp_path):
    run = tmp_path / "run"
    train(run, "optim.lr=0.002", "optim.beta1=0.5", "optim.beta2=0.6", "train.stop_at=4", "data.allow_change=true")
    (file := tmp_path / "more.yaml").write_text("optim: {beta1: 0.7, beta2: 0.7}")
    request = resolved(run, "optim.beta2=0.8", preset="demo", config_file=file)
    optim = request.config.optim
    assert (optim.lr, optim.beta1, optim.beta2) == (0.002, 0.7, 0.8)
    assert (request.config.train.stop_at, request.config.data.allow_change) == (None, False)
    assert request.kept == ["optim.lr=0.002"]


@pytest.mark.parametrize("lost", [[], ["attempts"], ["run.json"], ["attempts", "run.json", "saved.json"]], ids=str)
def test_a_bare_resume_ends_as_the_whole_command_would_have(tmp_path, lost):
    recipe = ("optim.lr=0.002", "ema.decay=0.5", "train.seed=3")
    for stop in (5, 12):
        train(tmp_path, *recipe, "checkpoint.every_steps=2", "checkpoint.keep_last=100", f"train.stop_at={stop}")
    for path in (tmp_path / name for name in lost):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    assert train(tmp_path).training.restored.step == 12
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)
    assert {5, 12, 30} <= {checkpoint["step"] for checkpoint in summarize(Run(str(tmp_path)))["checkpoints"]}


def test_each_change_is_logged_and_shown_with_its_step(tmp_path, caplog):
    train(tmp_path, "train.stop_at=10")
    train(tmp_path, "optim.lr=0.5e-2", "train.stop_at=20")
    train(tmp_path, "log.every_steps=5")
    assert "optim.lr (0.01, now 0.005), from step 10" in caplog.text
    summary = summarize(Run(str(tmp_path)))
    changes = [(change["step"], change["key"], change["old"], change["new"]) for change in summary["changes"]]
    assert changes == [(10, "optim.lr", 0.01, 0.005), (20, "log.every_steps", 1, 5)]
    assert "at step 10: optim.lr (0.01, now 0.005)" in describe_run(summary)
    assert "<td>10<td>optim.lr<td>0.01<td>0.005" in render([Run(str(tmp_path))])


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["optim.lr=0.5", "train.seed=2"], r"no step would be trained with train.seed \(0, now 2\), optim.lr"),
        (["optim.lr=0.5", "train.steps=40", "train.stop_at=30"], "Raise train.stop_at"),
        (["train.steps=29"], "train.steps=29 ends before step 30"),
        (["train.epochs=2"], "train.epochs=2 ends before step 30"),
        (["init.path=.", "train.steps=40"], "never read init.path"),
        (["points=50", "train.steps=40"], "data.allow_change"),
    ],
)
def test_settings_that_would_not_train_are_refused_and_leave_no_trace(tmp_path, overrides, words):
    train(tmp_path)
    before = summarize(Run(str(tmp_path)))
    with pytest.raises(UserError, match=words):
        train(tmp_path, *overrides)
    assert summarize(Run(str(tmp_path))) == before


def test_a_run_that_was_not_named_can_only_be_resumed_and_extended(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("runs/toy-demo", "train.stop_at=10")
    run = Run("runs/toy-demo")
    for overrides in ([], ["train.steps=60", "log.every_steps=3", "checkpoint.keep_last=9", "train.micro_batch=2"]):
        resolved(None, *overrides).check(run, "job")
    with pytest.raises(UserError, match=r"train.seed \(0, now 1\), optim.lr.*\n.*--out runs/toy-demo"):
        resolved(None, "optim.lr=1", "train.seed=1").check(run, "job")
    resolved("runs/toy-demo", "optim.lr=1").check(run, "job")


def test_settings_that_failed_before_their_first_step_do_not_stick(tmp_path):
    with pytest.raises(UserError, match="empty"):
        train(tmp_path, "points=0")
    train(tmp_path)
    assert weights_of(tmp_path) == undisturbed_weights()


def test_a_fork_with_no_step_left_is_not_called_finished_with_its_new_settings(tmp_path):
    train(tmp_path / "a")
    invoke("fork", tmp_path / "a", "--out", tmp_path / "b", "optim.lr=0.5")
    with pytest.raises(UserError, match=r"no step would be trained with optim.lr \(0.01, now 0.5\)"):
        train(tmp_path / "b")
    train(tmp_path / "b", "train.steps=31")
    changes = summarize(Run(str(tmp_path / "b")))["changes"]
    assert {(change["step"], change["key"]) for change in changes} == {(30, "train.steps"), (30, "optim.lr")}


@pytest.mark.parametrize("batch", [8, 32])
def test_a_new_batch_size_keeps_the_epochs_and_the_rate(tmp_path, batch):
    recipe = ("points=128", "train.epochs=6")
    whole = train(tmp_path / "whole", *recipe).training
    train(tmp_path / "run", *recipe, "train.stop_at=20")
    train(tmp_path / "run", f"train.global_batch={batch}", "train.stop_at=23")
    changed = train(tmp_path / "run").training
    assert changed.state.samples == whole.state.samples == 6 * 128
    assert changed.lr_factor(20) == whole.lr_factor(20)
    assert changed.lr_factor(20 + 64 // batch) == pytest.approx(whole.lr_factor(24))


def test_the_command_refuses_other_data_before_it_claims_the_run(tmp_path):
    train(tmp_path, "train.stop_at=10")
    assert_refused(genk8s("run", TOY, "--out", tmp_path, "points=50", check=False), "data.allow_change")
    summary = json.loads(invoke("inspect", tmp_path, "--json").stdout)
    assert (summary["state"], len(summary["attempts"]), summary["settings"]["points"]) == ("stopped", 1, 100)


@pytest.mark.parametrize(
    "overrides", [["train.global_batch=1e12"], ["train.global_batch=1e6", "train.micro_batch=1"], ["data.workers=1e5"]]
)
def test_absurd_sizes_are_refused(tmp_path, overrides):
    with pytest.raises(UserError, match=overrides[0].partition("=")[0]):
        resolved(tmp_path, *overrides)


def test_a_model_that_no_memory_holds_is_a_mistake_and_not_a_crash(tmp_path):
    with pytest.raises(UserError, match="does not fit this machine's memory"):
        train(tmp_path, "width=1e15")
