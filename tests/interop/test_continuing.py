"""An import goes on where the original's trainer stopped.

Each case writes one of our own checkpoints as that trainer would have saved it, by torch's own optimiser. Training on
from the import must then give the weights of the run that never stopped.
"""

import pytest
import safetensors.torch
import torch

from genk8s_trainers.checkpoints.load import read_group
from genk8s_trainers.distributed.world import World
from genk8s_trainers.runs import Run
from tests.families.using import command
from tests.support.training import copy_run, train, weights_of

LENGTH = ("train.steps=4", "checkpoint.keep_steps=2", "preview.every_steps=0")
ADVERSARIAL = ("adversarial.enabled=true", "adversarial.width=4", "adversarial.layers=1", "adversarial.start=0")


class Stopped:
    """The state after two of four steps."""

    def __init__(self, folder, family, *settings):
        self.folder, self.family, self.settings = folder, family, (*LENGTH, *settings)
        model = train(folder / "whole", *self.settings, family=family, preset="tiny").training.model
        self.model, self.moments, self.ema = (self.group("whole", name) for name in ("model", "optimizer", "ema"))
        self.model = {name: self.model[name] for name in model.state_dict()}

    def group(self, run, name):
        run = Run(str(self.folder / run))
        manifest = next(each for each in run.checkpoints.good() if each.step == 2)
        return read_group(run, manifest, World.alone(torch.device("cpu")), name)

    def optimizer(self, *groups):
        optimizer = torch.optim.Adam([{"params": [self.model[name] for name in group]} for group in groups])
        for name in (name for group in groups for name in group):
            keys = ("step", "exp_avg", "exp_avg_sq")
            optimizer.state[self.model[name]] = {key: self.moments[f"{name}.{key}"] for key in keys}
        return optimizer.state_dict()

    def bring(self, weights, *words, out="imported"):
        if isinstance(weights, dict):
            torch.save(weights, weights := self.folder / "checkpoint.pt")
        options = "--weights", weights, "--out", self.folder / out, "--preset", "tiny"
        return command("import", self.family, *options, *self.settings, *words)

    def goes_on_alike(self):
        train(self.folder / "imported", *self.settings, family=self.family, preset="tiny")
        return weights_of(self.folder / "imported") == weights_of(self.folder / "whole")


def test_flowsr_keeps_its_trained_and_its_averaged_weights(tmp_path):
    run, told = (
        Stopped(tmp_path, "flowsr"),
        ("ir.sigma_pertubation=0.9", "ir.degradation=sr_interp", "fm_model.distilled=0"),
    )
    content = {
        "optimizer": run.optimizer(run.model),
        "model": {f"module.{n}": t for n, t in run.model.items()},
        "step": 2,
    }
    content["ema"] = {"shadow_params": [run.ema[name] for name in run.model]}
    assert run.bring(content, *told)["step"] == 2
    torch.testing.assert_close(run.group("imported", "ema"), run.ema, rtol=0, atol=0)
    assert run.goes_on_alike()
    assert run.bring(content, *told, "--weights-only", out="tuned")["step"] == 0
    assert "raise it past 2" in run.bring(content, *told, "train.steps=1", out="short")["notes"][-1]


def test_jump_has_its_step_only_in_the_optimiser(tmp_path):
    run = Stopped(tmp_path, "jump")
    # The file's own order decides, whatever ours is.
    backwards = dict(reversed(run.model.items()))
    assert run.bring({"model": backwards, "optimizer": run.optimizer(backwards), "epoch": 7})["step"] == 2
    assert run.goes_on_alike()


@pytest.mark.parametrize("place", ["folder", "file in S3"])
def test_randar_has_two_groups_in_a_file_beside_the_weights(tmp_path, place, request):
    run, saved = Stopped(tmp_path, "randar", "model.n_layer=11"), tmp_path / "iters_00000002"
    saved.mkdir()
    safetensors.torch.save_file(run.model, saved / "model.safetensors")
    groups = ([name for name, t in run.model.items() if (t.ndim >= 2) == decays] for decays in (True, False))
    torch.save(run.optimizer(*groups), saved / "optimizer.bin")
    if place != "folder":
        saved = f"{copy_run(saved, request.getfixturevalue('bucket') + '/saved').url}/model.safetensors"
    sizes = "model.n_head=2", "model.block_size=16", f"tokenizer.path={tmp_path / 'whole'}"
    assert run.bring(saved, *sizes)["step"] == 2
    assert run.goes_on_alike()


def test_vq_takes_the_discriminator_and_both_optimisers(tmp_path):
    run = Stopped(tmp_path, "vq", *ADVERSARIAL, "reseed.enabled=false")
    critic = [name for name in run.model if name.startswith("discriminator.")]
    tokenizer = {name: tensor for name, tensor in run.model.items() if name not in critic}
    # The original's discriminator ends with a bias, and keeps running statistics.
    run.model |= {(bias := critic[-1].replace("weight", "bias")): torch.zeros(1)}
    run.moments |= {f"{bias}.{key}": torch.zeros(1) for key in ("step", "exp_avg", "exp_avg_sq")}
    theirs = {name.removeprefix("discriminator."): run.model[name] for name in (*critic, bias)}
    content = {"model": tokenizer, "optimizer": run.optimizer(tokenizer), "steps": 2}
    content |= {"discriminator": {"main.3.running_mean": torch.ones(8), **theirs}}
    assert "discriminator begins anew" in " ".join(run.bring(content, out="half")["notes"])
    assert "Left out the discriminator" in " ".join(run.bring(content, "adversarial.width=2", out="other")["notes"])
    run.bring(content | {"optimizer_disc": run.optimizer([*critic, bias])})
    assert run.goes_on_alike()


def test_a_state_that_does_not_fit_is_left_out_and_named(tmp_path):
    run = Stopped(tmp_path, "jump")
    names, broken = list(run.model), run.optimizer(run.model)
    broken["state"][0]["exp_avg"] = broken["state"][0]["exp_avg"] * torch.nan
    cases = [(run.optimizer(names[1:]), ()), (run.optimizer(names[::-1]), ()), (broken, ())]
    for number, (state, words) in enumerate([*cases, (run.optimizer(names), ("optim.name=sgd",))]):
        report = run.bring({"model": run.model, "optimizer": state}, *words, out=str(number))
        assert report["step"] == 0 and "Left out the optimiser's state" in report["notes"][-1]


def test_names_beat_the_order_and_other_settings_are_named(tmp_path):
    run = Stopped(tmp_path, "jump")
    state = run.optimizer(names := list(reversed(run.model)))
    state["param_groups"][0] |= {
        "param_names": [f"module.{n}" for n in names],
        "betas": (0.8, 0.999),
        "weight_decay": 0.1,
    }
    notes = " ".join(run.bring({"model": run.model, "optimizer": state})["notes"])
    assert "optim.beta1=0.8 optim.weight_decay=0.1 optim.name=adam " in notes and "rate is 0.001" in notes
    assert "no names" not in notes and run.goes_on_alike()
