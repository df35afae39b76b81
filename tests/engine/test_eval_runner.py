"""Previews and evaluation cannot harm training."""

import pytest
import torch

from genk8s.terminal.run_summary import describe_run
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import StoreError
from tests.support.job import causes
from tests.support.programs import wait_for
from tests.support.training import TOY, train, undisturbed_weights, weights_of

BOTH = ("preview.every_steps=10", "eval.every_steps=10")


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    "error", [RuntimeError("no memory"), UserError("no memory"), SystemExit("no memory")], ids=repr
)
def test_failures_are_counted_and_named_and_the_same_command_makes_up_for_the_last(tmp_path, monkeypatch, error):
    for hook in ("sample", "measure"):
        monkeypatch.setattr(find_family(TOY).load_task(), hook, raising(error))
    train(tmp_path, *BOTH)
    run = Run(str(tmp_path))
    summary = summarize(run)
    assert (causes(summary), summary["evaluation_failures"]) == (["finished"], {"preview": 3, "evaluation": 3})
    assert "3 previews. The preview of step 30 failed: " in describe_run(summary)
    assert "no memory" in summary["evaluation_errors"]["evaluation"]
    assert weights_of(tmp_path) == undisturbed_weights()

    monkeypatch.undo()
    train(tmp_path)
    assert (summarize(run)["evaluation_errors"], list(run.previews())) == ({}, [30])
    assert "eval/loss" in run.history()[-1]
    monkeypatch.setattr(find_family(TOY).load_task(), "sample", raising(error))
    train(tmp_path)
    assert summarize(run)["evaluation_errors"] == {}


@pytest.mark.parametrize(
    ("hook", "error"), [("load_held_out", UserError("There is no such file")), ("sample", ImportError("no such file"))]
)
def test_what_they_lack_is_found_before_the_first_step(tmp_path, monkeypatch, hook, error):
    monkeypatch.setattr(find_family(TOY).load_task(), hook, raising(error))
    with pytest.raises(UserError, match="no such file"):
        train(tmp_path, *BOTH)
    assert Run(str(tmp_path)).history() == []


@pytest.mark.parametrize("recipe", [(), ("ema.decay=null",)], ids=str)
def test_a_preview_that_writes_to_the_weights_changes_nothing(tmp_path, monkeypatch, recipe):
    def ruin(_, model, count):
        model.requires_grad_(False).layers[0].weight.zero_()
        raise RuntimeError

    undisturbed = train(tmp_path / "plain", *recipe).training.state.groups
    monkeypatch.setattr(find_family(TOY).load_task(), "sample", ruin)
    torch.testing.assert_close(train(tmp_path / "run", *recipe, *BOTH).training.state.groups, undisturbed)


def test_a_preview_that_the_store_refuses_has_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "write_preview", raising(StoreError("The disk is full.")))
    train(tmp_path, "preview.every_steps=100")
    assert "The disk is full" in summarize(Run(str(tmp_path)))["evaluation_errors"]["preview"]


def test_an_evaluation_that_fails_on_one_rank_restarts_nothing(new_job, tmp_path):
    job = new_job(tmp_path / "run", "eval.every_steps=3", "eval.batch=8", "metrics.port=0")
    node = job.add_node(procs=2)
    job.wait_until_training(2)

    def failures():
        return sum(sample.value for sample in node.metrics().get("genk8s_evaluation_failures_total", ()))

    for count, fault in enumerate(("raise-in-load-1", "raise-in-measure-0"), 1):
        job.fire(fault)
        wait_for(lambda count=count: failures() == count, "the failure to be counted")
    summary = job.finish()
    assert (causes(summary), summary["evaluation_failures"]["evaluation"]) == (["finished"], 2)
    assert "eval/loss" in summary["metrics"]


def test_a_final_preview_that_is_broken_off_is_done_again_until_it_has_a_reason_to_fail(new_job, tmp_path):
    job = new_job(tmp_path / "run", "preview.every_steps=1000")
    job.switch("slow").unlink()
    job.switch("hold-preview").touch()
    node = job.add_node()
    wait_for(job.switch("in-preview").exists, "the preview")
    node.terminate()
    assert node.exit_code() == 143
    assert (job.summary()["state"], job.summary()["step"]) == ("interrupted", 300)
    job.switch("hold-preview").rename(job.switch("slow"))
    job.switch("segfault-in-preview-always").touch()
    node = job.add_node()
    assert causes(job.finish()) == ["preempted", "crash", "crash", "finished"]
    assert "The preview of step 300 failed: It ended the worker each time" in node.output
