"""What a sweep's flags mean, and what is refused before anything is written."""

import collections
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config import Config
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.sweeps.beginning import begin, plan
from genk8s_trainers.sweeps.record import Sweep
from genk8s_trainers.sweeps.request import Request, Search
from genk8s_trainers.sweeps.space import parse_axes, trials_of
from tests.support.programs import invoke
from tests.support.training import TOY, train


def define(*vary, overrides=(), stored=None, preset=None, file=None, **search):
    request = Request(find_family(TOY), preset, overrides, Search(list(vary), **{"metric": "loss"} | search), "demo")
    return request.with_file(file).define(stored, "there")


def test_a_grid_has_every_combination_with_values_of_the_settings_types():
    definition, configs = define("optim.lr=1e-3, 0.5", "checkpoint.keep_steps=[1,2],[]", "ema.decay=null")
    assert [list(trial.settings.values()) for trial in definition.trials] == [
        [lr, steps, None] for lr in (0.001, 0.5) for steps in ([1, 2], [])
    ]
    assert [config.optim.lr for config in configs] == [0.001, 0.001, 0.5, 0.5]


@given(st.integers(), st.integers(1, 40), st.floats(1e-9, 1e3), st.floats(1.01, 1e6))
def test_draws_are_distinct_and_in_range_and_more_of_them_keep_the_first(seed, count, low, ratio):
    vary = [f"optim.lr=log:{low}:{low * ratio}", "train.seed=uniform:2:4", "optim.name=adam,sgd"]
    axes = parse_axes(vary, Config)
    trials = trials_of(axes, count, seed)
    assert trials == trials_of(axes, count + 5, seed)[:count]
    assert len({tuple(trial.values()) for trial in trials}) == count
    assert all(low <= float(trial["optim.lr"]) <= low * ratio for trial in trials)
    assert {trial["train.seed"] for trial in trials} <= {"2", "3", "4"}


def test_a_log_range_gives_each_decade_the_same_share_and_whole_numbers_reach_both_ends():
    trials = trials_of(parse_axes(["optim.lr=log:1e-5:1e-1", "train.seed=uniform:0:3"], Config), 1000, 0)
    decades = collections.Counter(math.floor(math.log10(float(trial["optim.lr"]) * 0.999)) for trial in trials)
    for counts in (decades, collections.Counter(trial["train.seed"] for trial in trials)):
        assert [200 < count < 300 for _, count in counts.most_common(4)] == [True] * 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--vary optim.lrr=1,2", "Did you mean 'optim.lr'"),
        ("--vary optim.name=adam,lion", "lion"),
        ("--vary optim.name=adam,sgd,radam,lion --trials 1 --seed 1", "lion"),
        ("--vary optim.lr=0.1,fast", "optim.lr must be a number"),
        ("--vary optim.lr=0.1,1e-1", "same value twice"),
        ("--vary optim.lr=0.1,", "empty value"),
        ("--vary optim.lr", "no values"),
        ("--vary optim.beta1=uniform:0.5:1.5 --trials 1", "optim.beta1 must be at most"),
        ("--vary optim.lr=log:0:1 --trials 2", "Begin above 0"),
        ("--vary optim.lr=log:1:0.1 --trials 2", "the lower first"),
        ("--vary optim.lr=log:0.1:inf --trials 2", "two numbers"),
        ("--vary width=uniform:1.5:3 --trials 2", "whole number"),
        ("--vary optim.lr=log:0.1:1", "Add --trials"),
        ("--vary width=1,2 --trials 3", "only 2 different"),
        ("--vary optim.lr=log:0.1:1 --trials 1001", "1 to 1,000"),
        (" ".join(f"--vary k{key}=0,1,2,3,4,5,6,7,8,9" for key in range(12)), "1,000,000,000,000 trials"),
        ("--vary width=1,2 --vary width=3", "twice"),
        ("--vary width=1,2 width=3", "both set and varied"),
        ("--vary train.global_batch=16,1 --procs 2", "without a sample"),
        ("--vary data.path=nowhere,else", "nothing at"),
        ("--vary width=1,2 --rungs 3", "Add --halving"),
        ("--vary width=1,2 --metric=", "Add --metric"),
        ("--vary width=1,2 --metric eval/accuracy", "Add --maximize"),
        ("", "Add --vary"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, flags, words):
    with pytest.raises(UserError, match=words):
        invoke("sweep", TOY, "--metric", "loss", "--out", tmp_path / "sweep", *flags.split())
    assert not list(tmp_path.iterdir())


def test_a_varied_key_takes_the_place_of_the_files(tmp_path):
    (tmp_path / "base.yaml").write_text("width: 3\noptim: {lr: 0.5}")
    _, configs = define("optim.lr=0.1,0.2", file=tmp_path / "base.yaml")
    assert [(config.width, config.optim.lr) for config in configs] == [(3, 0.1), (3, 0.2)]


def test_a_sweep_goes_on_only_with_settings_that_keep_its_trials_comparable():
    vary, given = "optim.lr=log:0.01:1", {"overrides": ["width=3"], "trials": 4}
    stored, _ = define(vary, **given)
    assert define(vary, stored=stored, trials=4)[0] == stored
    turned, _ = define(vary, stored=stored, maximize=True, **given)
    assert (turned.maximize, define(vary, stored=turned, **given)[0].maximize) == (True, True)
    more, configs = define(vary, stored=stored, overrides=["checkpoint.keep_last=1"], trials=6)
    assert (more.trials[:4], configs[5].width, configs[0].checkpoint.keep_last) == (stored.trials, 3, 1)
    for change, words in [
        ({"overrides": ["width=4"]}, r"width \(3, now 4\)"),
        ({"overrides": ["log.every_steps=7"]}, "log.every_steps"),
        ({"overrides": ["train.stop_at=7"]}, "train.stop_at=null"),
        ({"metric": "error"}, "--metric loss"),
        ({"seed": 1}, "--seed 0"),
        ({"trials": 3}, "4 trials"),
        ({"halving": True}, "no halving"),
        ({"preset": "other"}, "--preset demo"),
    ]:
        with pytest.raises(UserError, match=f"another sweep: .*{words}"):
            define(vary, stored=stored, **given | change)


@pytest.mark.parametrize("step", [[], ["init.step=best"]])
def test_all_trials_start_from_the_same_step_of_a_run_that_trains_on(tmp_path, step):
    train(base := tmp_path / "base", "train.stop_at=5", "eval.every_steps=5", "checkpoint.keep_best=loss")
    search = Search(["optim.lr=0.1,0.2"], "loss")
    request = Request(find_family(TOY), None, [f"init.path={base}", *step], search, "demo")
    begin(sweep := Sweep(str(tmp_path / "sweep")), request, 1)
    train(base, "checkpoint.keep_last=1", "checkpoint.keep_trail=false")
    assert [config.init.step for config in plan(sweep, request)[1]] == [5, 5]
    assert checkpoint_at(Run(str(base)), 5).step == 5
