"""A sharded run learns what an unsharded one does, and stores the same files."""

from pathlib import Path

import pytest
import torch
from torch import nn

import genk8s as client
from genk8s_trainers.checkpoints.load import read_group
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.memory import describe_full_device
from genk8s_trainers.engine.sharding.optimizers import fit_to_rows
from genk8s_trainers.engine.units import checked_units, repeated_blocks
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from tests.engine.own_families import Unusual
from tests.support.programs import genk8s
from tests.support.training import train, weights_of

STACKED = f"{Path(__file__).with_name('sharded_families.py')}:Stacked"
SHARD, EXACT = "train.shard=true", "train.exact=true"


def run(out, procs, *overrides, **options):
    return genk8s("run", STACKED, "--out", out, "--procs", procs, *overrides, **options)


def stored(out):
    store = Run(str(out))
    groups = ("model", "optimizer", "ema")
    return {
        group: read_group(store, store.checkpoints.newest(), World.alone(torch.device("cpu")), group)
        for group in groups
    }


def test_three_processes_with_uneven_batches_learn_evaluate_and_store_as_unsharded_ones(tmp_path):
    # The ranks get two, two and three micro-batches. SGD keeps a difference in rounding small.
    settings = ("train.global_batch=19", "train.micro_batch=3", "optim.name=sgd", "optim.lr=0.1", "train.steps=6")
    settings += ("preview.every_steps=3", "eval.every_steps=3", "eval.count=0", "checkpoint.snapshot_every=3")
    run(tmp_path / "whole", 3, *settings)
    run(tmp_path / "sharded", 3, *settings, SHARD)
    torch.testing.assert_close(stored(tmp_path / "sharded"), stored(tmp_path / "whole"), rtol=1e-3, atol=1e-5)
    whole, sharded = (Run(str(tmp_path / name)) for name in ("whole", "sharded"))
    for key in ("eval/loss", "loss", "grad_norm"):
        assert sharded.history()[-1][key] == pytest.approx(whole.history()[-1][key], rel=1e-3)
    assert list(sharded.previews()) == [3, 6]
    models = [client.load(str(tmp_path / name), step=3, family=STACKED).model for name in ("whole", "sharded")]
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("settings", [("train.precision=bf16",), ("habit=phases", "train.checkpoint_activations=true")])
def test_exact_mode_gives_one_result_at_any_number_of_processes(tmp_path, settings):
    settings = (SHARD, EXACT, *settings)
    train(tmp_path / "alone", *settings, family=STACKED)
    run(tmp_path / "resized", 2, *settings, "train.stop_at=5")
    run(tmp_path / "resized", 3)
    assert weights_of(tmp_path / "resized") == weights_of(tmp_path / "alone")
    torch.testing.assert_close(stored(tmp_path / "resized"), stored(tmp_path / "alone"), rtol=0, atol=0)


def test_a_run_goes_on_sharded_or_not_and_its_checkpoint_does_not_depend_on_the_cut(tmp_path):
    train(tmp_path / "first", "train.stop_at=4", family=STACKED)
    # At a rate of 0 the weights only pass through a restore and a save.
    run(tmp_path / "first", 2, SHARD, "train.stop_at=5", "optim.lr=0")
    run(tmp_path / "tuned", 2, SHARD, "train.steps=1", "optim.lr=0", f"init.path={tmp_path / 'first'}")
    expected = train(tmp_path / "whole", "train.stop_at=4", family=STACKED).training.model.blocks[1].up.weight
    assert stored(tmp_path / "first")["model"]["blocks.1.up.weight"].equal(expected)
    averaged = stored(tmp_path / "first")["ema"]["blocks.1.up.weight"]
    assert stored(tmp_path / "tuned")["model"]["blocks.1.up.weight"].equal(averaged)
    assert train(tmp_path / "first", "train.shard=false", family=STACKED).training.restored.step == 5


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("habit=scalar", "scale have none"),
        ("habit=changes in forward", "changes blocks.1.up.bias"),
        ("habit=reaches into a unit", "outside of that unit"),
        ("habit=penalty", "outside of that unit"),
        ("habit=averaged", "no process has all"),
        ("optim.name=adamw8bit", "cannot be sharded"),
    ],
)
def test_what_cannot_be_sharded_is_refused_before_the_first_step(tmp_path, setting, words):
    with pytest.raises(UserError, match=words):
        train(tmp_path, SHARD, setting, family=STACKED)
    assert Run(str(tmp_path)).checkpoints.newest() is None


@pytest.mark.parametrize("name", ["SGD", "AdamW", "RAdam", "NAdam", "RMSprop", "Adadelta", "Adamax", "Adagrad"])
def test_an_elementwise_optimiser_is_accepted_and_left_untouched(name):
    parameter = nn.Parameter(torch.ones(3, 2))
    optimizer = getattr(torch.optim, name)([parameter], lr=0.1)
    before = len(optimizer.state)
    fit_to_rows(optimizer, is_exact=False)
    assert (len(optimizer.state), optimizer.param_groups[0]["lr"], parameter.sum()) == (before, 0.1, 6)


@pytest.mark.parametrize("kind", [torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS, Unusual])
def test_an_optimiser_that_needs_whole_tensors_is_refused(kind):
    with pytest.raises(UserError, match=f"{kind.__name__} needs whole tensors"):
        fit_to_rows(kind([nn.Parameter(torch.ones(3, 2))], lr=0.1), is_exact=False)


def test_units_are_the_outermost_repeated_blocks_that_share_nothing():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))

    model = nn.ModuleDict(
        {"levels": nn.ModuleList(nn.ModuleList([block(), block()]) for _ in range(2)), "last": block()}
    )
    model.last[0].weight = model.levels[1][1][0].weight
    assert repeated_blocks(model) == [*model.levels[0], model.levels[1][0]]
    with pytest.raises(UserError, match=r"levels\.0, last cannot be units"):
        checked_units([model.levels[0], model.last], model)


def test_activation_checkpointing_keeps_less_and_changes_no_bit(tmp_path):
    def kept_bytes(name, *overrides):
        training, sizes = train(tmp_path / name, *overrides, family=STACKED).training, []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            training.model(torch.ones(256, 4), [], {"index": [torch.arange(256)]})
        return sum(sizes)

    assert kept_bytes("again", "train.checkpoint_activations=true") < kept_bytes("plain") / 3
    assert weights_of(tmp_path / "again") == weights_of(tmp_path / "plain")


@pytest.mark.chaos
def test_a_full_device_is_explained_by_what_fills_it(tmp_path, monkeypatch):
    training = train(tmp_path / "fits", "train.steps=1", family=STACKED).training
    by_activations = describe_full_device(training.config.train, training, 2**33)
    assert "8.0 GiB for activations.\nUse a train.micro_batch below 4, or train.checkpoint_act" in by_activations
    assert "\nUse train.shard=true" in describe_full_device(training.config.train, training, 40_000)
    monkeypatch.setenv("OUT_OF_MEMORY", "1")
    assert (
        "The device ran out of memory, with" in run(tmp_path / "full", 1, "recovery.max_failures=1", check=False).stderr
    )
