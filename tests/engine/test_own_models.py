"""A task's own optimisers and phases, and models with unused parameters, BatchNorm, tied weights or a teacher."""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import merge
from genk8s_trainers.distributed.world import GroupBrokenError
from genk8s_trainers.engine.building import build_model
from genk8s_trainers.engine.layout import Layout
from genk8s_trainers.engine.setup import Place, Training
from genk8s_trainers.engine.updater import Updaters
from genk8s_trainers.engine.warm_start import copy_weights
from genk8s_trainers.errors import Genk8sError, UserError
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.interop.weights import Weights
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.manifest import DataOrigin
from genk8s_trainers.utils.tracebacks import located, own_frames_first
from tests.engine.own_families import FAIL_VARIABLE, Net, Plain
from tests.engine.test_datasets import batches_of
from tests.support.programs import genk8s, invoke
from tests.support.stepping import stepping
from tests.support.training import train, weights_of

FILE = Path(__file__).with_name("own_families.py")
OPTIMIZED, PHASED, BRANCHED = (f"{FILE}:{name}" for name in ("Optimized", "Phased", "Branched"))
CPU = torch.device("cpu")
# SparseAdam needs an embedding, and is in the family Branched.
KINDS = [kind.__name__ for kind in vars(torch.optim).values() if isinstance(kind, type)]
KINDS = [kind for kind in KINDS if kind not in ("Optimizer", "SparseAdam")] + ["Unusual"]


def plain_loop(training, step):
    """The first weights and the batches of a run, trained by an ordinary loop with its own `step`."""
    task = training.task
    model = build_model(task, CPU, training.build_seed)
    optimizers = task.build_optimizer(model)
    for number, batch in enumerate(batches_of(task.load_data(), range(training.state.step))):
        step(model, optimizers, number, batch)
    return model


@pytest.mark.parametrize("kind", KINDS)
def test_any_optimiser_resumes_bit_for_bit(kind, tmp_path):
    recipe = (f"kind={kind}", "optim.lr=0.01", "train.steps=6")
    whole = train(tmp_path / "whole", *recipe, "checkpoint.every_steps=1", family=OPTIMIZED).training
    train(tmp_path / "resumed", *recipe, "train.stop_at=3", family=OPTIMIZED)
    train(tmp_path / "resumed", family=OPTIMIZED)
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")
    stored = load_trained(Run(str(tmp_path / "resumed"))).model
    assert stored.first.weight.equal(whole.model.first.weight)
    assert not stored.first.weight.equal(build_model(whole.task, CPU, 0).first.weight)


def test_a_resume_takes_a_new_rate_and_refuses_another_optimiser_before_it_claims(tmp_path):
    train(tmp_path, "train.stop_at=3", family=OPTIMIZED)
    with pytest.raises(UserError, match="that of Adam, and build_optimizer gives SGD"):
        train(tmp_path, "kind=SGD", family=OPTIMIZED)
    assert len(Run(str(tmp_path)).attempts()) == 1
    before = weights_of(tmp_path)
    train(tmp_path, "optim.lr=0", family=OPTIMIZED)
    assert weights_of(tmp_path) == before


def test_phases_alternate_as_in_a_plain_loop_and_each_is_clipped_by_itself(tmp_path):
    def step(model, optimizers, number, batch):
        model.step = number
        for phase, optimizer in optimizers.items():
            model.zero_grad()
            model(*batch, phase=phase).backward()
            (group,) = optimizer.param_groups
            group["lr"] = optimizer.defaults["lr"] * (1 - number / 12)
            nn.utils.clip_grad_norm_(group["params"], 1.0)
            optimizer.step()

    training = train(tmp_path, family=PHASED).training
    torch.testing.assert_close(training.model.state_dict(), plain_loop(training, step).state_dict())
    (row,) = Run(str(tmp_path)).history()
    assert row["loss"] == pytest.approx(row["first/loss"] + row["second/loss"])
    scores = training.task.measure(training.model, batches_of(training.task.load_data(), range(1))[0])
    assert list(scores) == ["loss", "first/loss", "second/loss"]


def test_a_guard_skips_only_its_own_phase_and_divergence_names_it(tmp_path):
    with pytest.raises(Genk8sError, match="last 12 updates were skipped in the phase second"):
        train(tmp_path, "optim.spike_norm=10", "optim.spike_after=0", family=PHASED)
    assert next(iter(Run(str(tmp_path)).history()))["first/loss"] > 0
    assert Run(str(tmp_path)).attempts()[-1].progress.metrics["skipped_spike"] == 12


def test_a_step_that_breaks_between_its_phases_leaves_the_step_before_whole(tmp_path, monkeypatch):
    monkeypatch.setenv(FAIL_VARIABLE, "5")
    with pytest.raises(ZeroDivisionError) as raised:
        train(tmp_path / "broken", family=PHASED)
    monkeypatch.delenv(FAIL_VARIABLE)
    train(tmp_path / "whole", "train.stop_at=5", family=PHASED)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")
    for name in ("broken", "whole"):
        train(tmp_path / name, family=PHASED)
    assert weights_of(tmp_path / "broken") == weights_of(tmp_path / "whole")

    assert located(raised.value).startswith(f"ZeroDivisionError: in the second phase ({FILE}, line ")
    own, _, whole = own_frames_first(raised.value).partition("\n\n")
    assert str(FILE) in own and "engine/loop.py" not in own and "engine/loop.py" in whole


@pytest.mark.parametrize(("family", "overrides"), [(PHASED, ()), (f"{FILE}:Optimized", ("kind=LBFGS",))])
def test_a_step_whose_group_breaks_after_an_update_is_rolled_back_and_done_again(tmp_path, family, overrides):
    def state_after(name, breaks):
        with stepping(tmp_path / name, family, "demo", *overrides) as (loop, step):
            step()
            if breaks:
                world, passes = loop.share.world, itertools.count(1)
                last = 2 * (1 + len(loop.share.micro_batches))

                def check():
                    if next(passes) == last:
                        raise GroupBrokenError

                world.check = check
                with pytest.raises(GroupBrokenError):
                    step()
                assert loop.trainer.state.roll_back()
            step()
            return loop.trainer.state.groups

    torch.testing.assert_close(state_after("broken", True), state_after("whole", False), rtol=0, atol=0)


def test_unused_parameters_and_batch_norm_give_a_plain_loops_result_on_three_ranks(tmp_path):
    def step(model, optimizers, number, batch):
        model.zero_grad()
        model(*batch)["loss"].backward()
        model.table.weight.grad = model.table.weight.grad.to_sparse(1)
        for optimizer in optimizers:
            optimizer.step()

    recipe = ("optim.clip_norm=0", "train.micro_batch=2")
    genk8s("run", BRANCHED, "--procs", 3, "--out", tmp_path / "three", *recipe)
    training = train(tmp_path / "one", *recipe, family=BRANCHED).training
    expected = plain_loop(training, step)
    for model in (training.model, load_trained(Run(str(tmp_path / "three"))).model):
        torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()))
        # The inputs are uniform between 0 and 1.
        torch.testing.assert_close(model.norm.running_mean, torch.full((4,), 0.47), rtol=0, atol=0.17)
    assert training.model.never.weight.equal(build_model(training.task, CPU, 0).never.weight)


@pytest.mark.parametrize(("name", "sharding"), [("Branched", "refused"), ("Phased", "ok")])
def test_they_pass_every_check_without_a_sampler(name, sharding):
    result = invoke("check", f"{FILE}:{name}")
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["ok"] * 6 + [sharding], result.stdout


def test_ranks_whose_weights_differ_are_stopped_and_nothing_of_theirs_is_stored(tmp_path):
    result = genk8s("run", f"{FILE}:Drifting", "--procs", 2, "--out", tmp_path, "recovery.max_failures=1", check=False)
    assert "Rank 1 has other weights than the first ranks, in first.weight" in result.stderr
    assert Run(str(tmp_path)).checkpoints.newest() is None


def test_one_sample_is_too_few_for_batch_norm(tmp_path):
    with pytest.raises(UserError, match="BatchNorm cannot train"):
        train(tmp_path, "train.micro_batch=1", family=BRANCHED)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda m: torch.optim.SGD(m.first.parameters()), "No optimiser holds second.weight"),
        (lambda m: [torch.optim.SGD(m.parameters()), torch.optim.SGD(m.first.parameters())], "first.weight .* twice"),
        (lambda m: {"a": [torch.optim.SGD(m.parameters())] * 2}, "twice in the phase a"),
        (lambda m: torch.optim.SGD(copy.deepcopy(m).parameters()), "no parameter of the model"),
        (lambda m: (o := torch.optim.SGD(m.parameters()), torch.optim.lr_scheduler.StepLR(o, 1)), "StepLR(?s:.*)lr_f"),
        (lambda m: torch.optim.lr_scheduler.StepLR(torch.optim.SGD(m.parameters()), 1).optimizer, "torch scheduler"),
        (lambda m: {}, "gave dict"),
        (lambda m: [], "holds a trainable"),
    ],
)
def test_optimisers_that_would_not_train_the_model_are_refused(build, words):
    task = type("Mine", (Plain,), {"build_optimizer": staticmethod(build)})(Config(), {})
    with pytest.raises(UserError, match=words):
        Updaters(task, Layout(Net()))


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("load_data(self): return iter([1])", "only iterable"),
        ("build_optimizer(self, model): return torch.optim.SGD(model.first.parameters())", "second.weight"),
        ("build_optimizer(self, model): return torch.optim.SGD(model.parameters())", "optim.lr=0.5 would have no eff"),
    ],
)
def test_such_mistakes_are_found_before_the_run_is_created(method, words, tmp_path):
    (tmp_path / "mine.py").write_text(f"{FILE.read_text()}\n\nclass Mine(Plain):\n    def {method}\n")
    with pytest.raises(UserError, match=words):
        train(tmp_path / "run", "optim.lr=0.5", family=f"{tmp_path}/mine.py:Mine")
    assert not (tmp_path / "run").exists()


def training_of(model, **settings):
    return Training(
        Plain(merge(Config, settings), {}), [0] * 64, model, {}, DataOrigin(64), 0, Place(torch.device("cpu"))
    )


def test_a_task_reaches_the_averaged_weights_without_a_copy():
    model = Net()
    with pytest.raises(UserError, match="do not exist yet"):
        Plain(Config(), {}).averaged(model)
    training = training_of(model, ema={"decay": 0.5, "warmup": False})
    teacher, first = training.task.averaged(model.first), model.first.weight.detach().clone()
    model.first.weight.data += 1
    training.ema.update(0)
    torch.testing.assert_close(teacher.weight.data, first + 0.5)
    assert not teacher.training and not teacher.weight.requires_grad and model.first.training
    assert teacher.weight.data_ptr() == training.ema.tensors["first.weight"].data_ptr()


def test_a_snapshot_has_the_average_under_both_names_of_a_tied_weight():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    training = training_of(model, ema={"decay": 0.5})
    model[0].weight.data += 1
    snapshot = training.state.averaged["model"]
    assert snapshot["1.weight"].equal(snapshot["0.weight"]) and not snapshot["1.weight"].equal(model[1].weight)


def test_fine_tuning_begins_from_the_average_of_a_tied_weight():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    # A checkpoint has the weight under both names, and its average under the first.
    stored = {"0.weight": torch.ones(2, 2), "1.weight": torch.zeros(2, 2)}
    with torch.no_grad():
        copy_weights(stored, model, Weights(stored))
    assert model[1].weight.eq(1).all()


def test_a_parameter_that_thaws_without_an_optimiser_is_an_error():
    model = Net()
    model.first.requires_grad_(False)
    training = training_of(model)
    model.requires_grad_(True)
    with pytest.raises(UserError, match=r"first\.weight were frozen"):
        training.begin_step(1)
