"""`checkpoint.keep_best`, and `best` in the place of a step."""

import json
import math
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import genk8s
from genk8s.terminal.run_summary import describe_run
from genk8s_trainers.engine import best_keeper
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.deletion import plan_deletion
from genk8s_trainers.runs.forking import checkpoint_at
from genk8s_trainers.runs.scores import scores_of
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import StoreError
from tests.support.job import RECIPE, causes
from tests.support.programs import invoke, wait_for
from tests.support.training import TOY, train, undisturbed_weights, weights_of

PRUNING = ("checkpoint.every_steps=2", "checkpoint.keep_last=1", "checkpoint.keep_trail=false")
# The held-out loss falls, so a run that keeps its highest must keep an early step.
WORST = ("eval.every_steps=3", "checkpoint.keep_best=loss", "checkpoint.maximize=true")


def kept(out):
    summary = summarize(Run(str(out)))
    return summary["best"], [stored["step"] for stored in summary["checkpoints"]]


def script_scores(patch, name, values):
    """Make the toy score `values[n]` after step n + 1."""
    task, steps = find_family(TOY).load_task(), [0]
    patch.setattr(task, "begin_step", lambda _, model, step: steps.append(step))
    patch.setattr(task, "score", lambda _, model: {name: values[steps[-1]]})


@pytest.mark.parametrize(("name", "step"), [("distance", 2), ("eval/top1_accuracy", 4)])
def test_the_first_of_the_best_finite_scores_wins_in_the_direction_of_its_name(tmp_path, monkeypatch, name, step):
    values = [math.nan, 1.0, -math.inf, 5.0, 1.0, 5.0, math.inf, 3.0]
    script_scores(monkeypatch, name.removeprefix("eval/"), values)
    train(tmp_path, "train.steps=8", "eval.every_steps=1", f"checkpoint.keep_best={name}", *PRUNING)
    best, steps = kept(tmp_path)
    assert (best["step"], best["value"], steps) == (step, values[step - 1], [step, 8])


@settings(max_examples=6)
@given(st.sets(st.integers(1, 11), max_size=3), st.sampled_from(["true", "false"]))
def test_however_a_run_is_stopped_the_best_is_that_of_its_history_and_has_that_score(stops, maximize):
    recipe = ("train.steps=12", "optim.lr=0.3", *WORST, f"checkpoint.maximize={maximize}", *PRUNING)
    with tempfile.TemporaryDirectory() as out:
        for stop in [*sorted(stops), 12]:
            train(out, *recipe, f"train.stop_at={stop}")
        losses = scores_of(Run(out))["eval/loss"]
        step = (max if maximize == "true" else min)(losses, key=losses.get)
        best, steps = kept(out)
        assert (best["step"], best["value"], steps) == (step, losses[step], sorted({step, 12}))
        again = json.loads(invoke("eval", out, "--step", "best", "--family", TOY, "--json").stdout)
        assert (again["step"], again["scores"]["loss"]) == (step, losses[step])


def test_best_works_wherever_a_step_does(tmp_path, location):
    train(location, *WORST, *PRUNING)
    assert weights_of(location) == undisturbed_weights()
    run = Run(location)
    best, options = checkpoint_at(run, "best"), ("--step", "best", "--family", TOY)
    assert best.step < 30
    assert genk8s.load(location, "best", TOY).step == best.step
    for command, *more in (("sample", "--out", tmp_path / "s"), ("export", "--out", tmp_path / "m.safetensors")):
        assert json.loads(invoke(command, location, *options, *more, "--json").stdout)["step"] == best.step
    invoke("fork", location, *options, "--out", tmp_path / "fork")
    assert weights_of(tmp_path / "fork") == best.weights_sha256
    for name, step in (("by-word", "best"), ("by-number", best.step)):
        train(tmp_path / name, f"init.path={location}", f"init.step={step}", "train.steps=2")
    assert weights_of(tmp_path / "by-word") == weights_of(tmp_path / "by-number")

    invoke("eval", location, *options, "eval.held_out_count=8")
    text = describe_run(summarize(run))
    assert f"step {best.step}, with the highest eval/loss" in text
    assert f"step {best.step} with eval.held_out_count=8: loss" in text
    assert list(scores_of(run)["scored/loss"]) == [best.step]


def test_mistakes_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(UserError, match=r"Set eval\.every_steps"):
        train(tmp_path, "checkpoint.keep_best=loss")
    with pytest.raises(UserError, match=r"'lost', which the evaluation does not report\.\nChoose one of: error, loss"):
        train(tmp_path, "eval.every_steps=20", "checkpoint.keep_best=lost")
    assert Run(str(tmp_path)).history() == []
    train(tmp_path, "train.steps=2")
    with pytest.raises(UserError, match="no best checkpoint"):
        checkpoint_at(Run(str(tmp_path)), "best")
    for step in ("worst", "-1"):
        with pytest.raises(UserError, match="or `best`"):
            invoke("sample", tmp_path, "--step", step)
        with pytest.raises(UserError, match=r"init\.step must be"):
            train(tmp_path / "other", f"init.path={tmp_path}", f"init.step={step}")


def test_scores_that_are_measured_otherwise_begin_anew_and_the_earlier_best_stays(tmp_path):
    train(tmp_path, *WORST, *PRUNING, "train.stop_at=10")
    first, _ = kept(tmp_path)
    train(tmp_path, "eval.batch=16", "train.stop_at=20")
    assert kept(tmp_path) == (first, [first["step"], 20])
    train(tmp_path, "eval.held_out_count=8")
    best, steps = kept(tmp_path)
    assert best["step"] > 20
    assert (summarize(Run(str(tmp_path)))["earlier_best"], steps) == (
        [first],
        sorted({first["step"], best["step"], 30}),
    )


def test_a_mark_that_the_store_refuses_is_tried_again_and_one_that_is_broken_off_is_made_up_for(tmp_path, monkeypatch):
    write, faults = best_keeper.write_mark, [RuntimeError("killed"), StoreError("down")]

    def failing(*arguments):
        if faults:
            raise faults.pop()
        write(*arguments)

    monkeypatch.setattr(best_keeper, "write_mark", failing)
    with pytest.raises(RuntimeError, match="killed"):
        train(tmp_path / "broken", *WORST, *PRUNING)
    assert kept(tmp_path / "broken")[0] is None
    train(tmp_path / "broken")
    train(tmp_path / "whole", *WORST, *PRUNING)
    assert kept(tmp_path / "broken") == kept(tmp_path / "whole")
    assert kept(tmp_path / "whole")[1] == [3, 30]


def test_a_node_that_is_killed_while_the_best_is_uploaded_does_not_lose_it(new_job, proxy, bucket, tmp_path):
    recipe = ("eval.every_steps=6", *WORST[1:], "checkpoint.keep_last=1", "checkpoint.keep_trail=false")
    job, killed = new_job(f"{bucket}/run", *recipe, "train.stop_at=30", nodes="2:2"), []

    def kill_once(exchange):
        if exchange.writes_checkpoint and "/0000000006-" in exchange.path and not killed:
            killed.append(job.node_of_rank(0))
            killed[0].kill()

    proxy.rule = kill_once
    job.add_nodes(2)
    wait_for(lambda: killed, "the upload of the best")
    nodes = [job.add_node(procs=1), *(node for node in job.nodes[:2] if node is not killed[0])]
    job.switch("slow").unlink()
    assert [node.exit_code() for node in nodes] == [0, 0]
    assert causes(job.summary()) == ["node_lost", "stopped"]
    # `genk8s delete` must know all that launchers and workers store.
    assert plan_deletion(Run(job.out)).others == []
    # The run goes on at another size.
    train(job.out, "train.stop_at=40")
    train(tmp_path / "whole", *RECIPE, *recipe, "train.stop_at=40")
    assert kept(job.out) == kept(tmp_path / "whole")
    assert kept(job.out)[1] == [6, 40]
    assert len({checkpoint_at(Run(str(out)), "best").weights_sha256 for out in (job.out, tmp_path / "whole")}) == 1
