"""A run that has stopped learning stops."""

import re
import shlex

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import merge
from genk8s_trainers.engine.health import Health
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.job import causes
from tests.support.programs import invoke, wait_for
from tests.support.toy import SWITCHES_VARIABLE
from tests.support.training import train, undisturbed_weights, weights_of
from tests.support.updating import configured_updater

LONG = ("train.steps=400", "schedule.name=constant")


@given(st.lists(st.booleans(), max_size=30), st.lists(st.integers(0, 49), max_size=12, unique=True))
def test_the_verdict_goes_by_the_last_50_updates_alone(earlier, applied):
    health, skips = Health(torch.device("cpu")), [*earlier, *(number not in applied for number in range(50))]
    for step, is_skipped in enumerate(map(torch.tensor, skips)):
        health.record(step, torch.tensor(1.0), is_skipped, is_skipped)
    assert bool(health.verdict(len(skips))) == (len(applied) <= 5)


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_the_relative_guard_skips_spikes_at_any_scale_and_follows_a_lasting_rise(scale):
    model = torch.nn.Linear(1, 1, bias=False)
    updater = configured_updater(
        model, lambda *_: True, merge(Config, {"optim.spike_ratio": 10, "optim.spike_after": 20})
    )
    skipped = []
    for step, norm in enumerate([1] * 60 + [11, 1, 9, 1000, 1] + [15] * 60):
        model.weight.grad = torch.full((1, 1), scale * norm)
        updater.apply(step, 0.0)
        skipped.append(updater.skipped()["spike"])
    assert skipped[59:65] == [0, 1, 1, 1, 2, 2]
    assert skipped[100] == skipped[-1]


def test_randars_presets_use_the_relative_guard():
    randar = find_family("randar")
    for preset in (name for name in randar.presets if name.startswith("randar_")):
        optim = randar.resolve(preset).optim
        assert (optim.spike_norm, optim.spike_ratio) == (None, 10)


@pytest.mark.parametrize("ruin", ["optim.lr=1e18", "optim.spike_norm=1e-9"])
def test_it_stops_and_the_command_that_it_prints_leads_back(tmp_path, ruin):
    keeping = ("checkpoint.every_steps=1", "checkpoint.keep_last=1", "checkpoint.keep_trail=false")
    train(tmp_path / "run", *LONG, *keeping, "optim.spike_after=22", "train.stop_at=20")
    with pytest.raises(Genk8sError, match="has diverged") as raised:
        train(tmp_path / "run", ruin)
    summary = summarize(Run(str(tmp_path / "run")))
    assert (summary["state"], summary["step"]) == ("diverged", 80)
    assert summary["reason"] == str(raised.value)
    command = shlex.split(re.search("genk8s (fork .*)", summary["reason"])[1])
    assert command[2:4] == ["--step", "20"]
    invoke(*command)
    assert train(tmp_path / "run-calmer", "train.stop_at=100").training.updaters.skipped()["nonfinite"] == 0


def test_a_short_run_of_skipped_updates_is_not_finished_however_often_it_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv(SWITCHES_VARIABLE, str(tmp_path))
    (tmp_path / "nan-always").touch()
    for _ in range(2):
        with pytest.raises(Genk8sError, match=r"last 30 updates were skipped.\nNo checkpoint is from before"):
            train(tmp_path / "run")


def test_a_diverged_run_that_is_resumed_with_a_remedy_goes_on(tmp_path):
    with pytest.raises(Genk8sError, match="has diverged"):
        train(tmp_path, *LONG, "optim.spike_norm=1e-9", "optim.spike_after=0")
    assert train(tmp_path, "optim.spike_norm=0", "train.steps=62").training.state.step == 62


def test_the_guards_memory_survives_a_resume(tmp_path):
    recipe = ("optim.spike_ratio=1.2", "optim.spike_after=3")
    train(tmp_path, *recipe, "train.stop_at=11")
    assert train(tmp_path).training.updaters.skipped()["spike"] > 0
    assert weights_of(tmp_path) == undisturbed_weights(*recipe)


def test_a_job_that_diverges_ends_on_every_node_with_no_retry_and_is_scraped_first(new_job, tmp_path):
    job = new_job(tmp_path / "run", "metrics.port=0", nodes="2")
    watched, other = job.add_nodes(2)
    job.wait_until_training(2)
    assert wait_for(lambda: watched.metrics().get("genk8s_diverged"), "the first heartbeat")[0].value == 0
    job.switch("nan-always").touch()
    job.switch("slow").unlink()
    assert other.exit_code() == 2
    assert watched.is_running
    wait_for(lambda: watched.metrics()["genk8s_diverged"][0].value == 1, "the metric")
    assert watched.exit_code() == 2
    assert (job.summary()["state"], causes(job.summary())) == ("diverged", ["diverged"])
