"""The model is the one that was built, on a resume, a fork, a sample and an export."""

from pathlib import Path

import pytest
import safetensors.torch
import torch

from genk8s_trainers.engine.frozen import enter_training_mode
from genk8s_trainers.errors import UserError
from genk8s_trainers.inference.import_export import exported
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from tests.engine.frozen_families import VALUE_VARIABLE
from tests.support.programs import genk8s, invoke
from tests.support.training import train, weights_of

TABLE = "part.0.weight"


def family(name):
    return f"{Path(__file__).with_name('frozen_families.py')}:{name}"


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_a_batch_norm_keeps_its_statistics_frozen_only_if_it_alone_was_put_in_eval_mode():
    def block():
        return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))

    model = torch.nn.Sequential(as_loaded := block().eval(), deliberate := block())
    deliberate[1].eval()
    enter_training_mode(model)
    assert (as_loaded[1].training, deliberate[1].training) == (True, False)


def test_a_frozen_part_keeps_its_mode_through_previews_and_the_rest_trains(tmp_path):
    model = train(tmp_path, "preview.every_steps=5", family=family("Loaded")).training.model
    assert not any(module.training for module in model.part.modules())
    assert all(module.training for module in model.layers.modules())


def test_what_was_drawn_at_random_comes_back_in_a_fork_with_another_seed_and_in_an_export(tmp_path):
    first = train(tmp_path / "a", "train.stop_at=5", family=family("Drawn")).training.model
    invoke("fork", tmp_path / "a", "--out", tmp_path / "b", "train.seed=1")
    forked = train(tmp_path / "b", family=family("Drawn")).training.model
    trained = load_trained(Run(str(tmp_path / "b")), None, ["train.seed=2"])
    drawn = {TABLE: first.part[0].weight, "noise": first.noise, "features": first.features}
    for model in (forked, trained.model):
        same({TABLE: model.part[0].weight, "noise": model.noise, "features": model.features}, drawn)
        assert (model.choice, list(model.arrays["shift"][0])) == (first.choice, list(first.arrays["shift"][0]))
    tensors = safetensors.torch.load(exported(trained))
    same({name: tensors[name] for name in drawn}, drawn)
    assert "ramp" not in tensors


def test_large_loaded_weights_are_left_out_and_checked_by_their_digest(tmp_path, monkeypatch):
    run, loaded = Run(str(tmp_path / "run")), family("Loaded")
    train(run.url, "train.stop_at=5", family=loaded)
    assert run.checkpoints.newest().bytes < 2**16
    (export := tmp_path / "export.safetensors").write_bytes(exported(load_trained(run)))
    monkeypatch.setenv(VALUE_VARIABLE, "0.5")
    for use in (lambda: train(run.url, family=loaded), lambda: load_trained(run)):
        with pytest.raises(UserError, match=f"frozen weights here are not those of .*{TABLE}"):
            use()
    assert TABLE in genk8s("import", loaded, "--weights", export, "--out", tmp_path / "new", check=False).stderr
    monkeypatch.delenv(VALUE_VARIABLE)
    assert train(run.url, family=loaded).training.restored.step == 5


@pytest.mark.parametrize("place", ["buffer", "attribute", "module"])
def test_loaded_values_outside_the_state_dict_may_differ_only_by_rounding(tmp_path, monkeypatch, place):
    hidden = family("Hidden")
    train(tmp_path, "train.stop_at=2", family=hidden)
    monkeypatch.setenv(VALUE_VARIABLE, f"{place}=1.0000002")
    train(tmp_path, "train.stop_at=4", "optim.lr=0.02", family=hidden)
    monkeypatch.setenv(VALUE_VARIABLE, f"{place}=1.01")
    for use in (lambda: train(tmp_path, family=hidden), lambda: load_trained(Run(str(tmp_path)))):
        with pytest.raises(UserError, match=rf"other values in {place}\S* than"):
            use()
    train(tmp_path, "data.allow_change=true", family=hidden)
    assert load_trained(Run(str(tmp_path))).step == 30


@pytest.mark.parametrize("name", ["ChangedInForward", "ChangedLater"])
def test_a_frozen_tensor_that_changes_is_saved(tmp_path, name):
    whole = train(tmp_path / "whole", family=family(name)).training.model
    for stop in (3, 9, 30):
        train(tmp_path / "parts", f"train.stop_at={stop}", family=family(name))
    assert weights_of(tmp_path / "parts") == weights_of(tmp_path / "whole")
    same(load_trained(Run(str(tmp_path / "parts"))).model.part[0].weight, whole.part[0].weight)


def test_fine_tuning_may_freeze_what_trained_and_train_what_was_frozen(tmp_path):
    train(tmp_path / "a", "train.steps=5", family=family("Loaded"))
    train(tmp_path / "b", "train.steps=5", f"init.path={tmp_path / 'a'}", family=family("Thawed"))
    train(tmp_path / "c", "train.stop_at=2", f"init.path={tmp_path / 'b'}", family=family("Loaded"))
    trained = read_weights(str(tmp_path / "b")).content[TABLE]
    assert (trained != 0.25).any()
    same(train(tmp_path / "c", family=family("Loaded")).training.model.part[0].weight.data, trained)


def test_optimiser_state_that_does_not_fit_is_an_error(tmp_path):
    train(tmp_path, "optim.name=sgd", "optim.beta1=0", "train.stop_at=5")
    with pytest.raises(UserError, match=r"optimiser's state .* missing: layers.0.weight.momentum_buffer"):
        train(tmp_path, "optim.beta1=0.9")
    assert train(tmp_path).training.restored.step == 5
