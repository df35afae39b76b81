"""The original's training script, through the real engine."""

import dataclasses

import pytest
import torch

from genk8s_trainers.engine.schedules import lr_factor
from genk8s_trainers.families.randar import FAMILY
from genk8s_trainers.families.randar.datasets import InMemory
from genk8s_trainers.families.randar.task import RandarTask
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from tests.families.randar.models import model_of, random_model
from tests.support.training import train
from tests.support.updating import configured_updater
from tests.support.vectors import Vector


def test_the_main_presets_rates_match_the_original():
    vector, config = Vector("randar", "schedules"), FAMILY.resolve("main")
    for name in vector.names("lr."):
        schedule, peak = dataclasses.replace(config.schedule, name=name), config.optim.lr
        rates = [peak * lr_factor(schedule, step, config.train.steps, peak) for step in vector["steps"].tolist()]
        vector.check(f"lr.{name}", rates)


@pytest.mark.parametrize("micro_batch", [3, 2])
def test_six_updates_match_the_original_with_and_without_accumulation(micro_batch, tmp_path, monkeypatch):
    vector = Vector("randar", "train_steps")
    model = model_of(vector)
    # The vector's labels have been dropped already.
    model.null_class = None
    batches = InMemory(**{key: vector[key].flatten(0, 1) for key in ("codes", "labels", "order")})
    monkeypatch.setattr(RandarTask, "build_model", lambda _: model)
    monkeypatch.setattr(RandarTask, "load_data", lambda _: batches)
    monkeypatch.setattr(
        "genk8s_trainers.engine.loader.sample_indices",
        lambda _train, _size, step, part, _origin: 3 * step + part.start + torch.arange(part.size).numpy(),
    )
    settings = ["train.steps=6", "train.global_batch=3", f"train.micro_batch={micro_batch}", "log.every_steps=1"]
    train(tmp_path, *settings, family="randar", preset="tiny")
    history = Run(str(tmp_path)).history()
    for ours, theirs in {"loss": "loss", "lr": "lr", "grad_norm": "global_grad_norm"}.items():
        vector.check(theirs, [row[ours] for row in history])
    final = load_trained(Run(str(tmp_path))).model
    for name in vector.names("final."):
        vector.check(f"final.{name}", final.get_parameter(name))


@pytest.mark.parametrize(("scale", "spikes"), [(0.1, 0), (1e3, 1)])
def test_the_main_presets_guard_sees_a_spike(scale, spikes):
    model = random_model()
    updater = configured_updater(model, lambda *_: True, FAMILY.resolve("main"))
    for step, factor in enumerate([1.0, 1.0, scale], 98):
        model.zero_grad()
        (factor * model(torch.randint(20, (4, 16)), torch.randint(3, (4,)))).backward()
        updater.apply(step, 1.0)
    assert updater.skipped()["spike"] == spikes


def test_the_preview_of_the_likeliest_codes_matches_the_original():
    vector = Vector("randar", "net_base")
    model = model_of(vector)
    labels = vector["labels"].masked_fill(vector["label_drop_uniform"] < 0.1, model.null_class)
    vector.check("argmax_codes", model.likeliest(vector["codes"], labels, vector["order"]))


def test_previews_need_neither_a_null_class_nor_a_large_batch(tmp_path):
    settings = ["train.steps=1", "preview.every_steps=1", "preview.count=20", "sample.batch=8"]
    train(tmp_path, *settings, "model.class_dropout_prob=0", family="randar", preset="tiny")
    names = [key.rpartition("/")[2] for key in Run(str(tmp_path)).previews()[1]]
    assert sorted(names) == ["gen.png", "gt_recon.png", "pred_recon.png"]
