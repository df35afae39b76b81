"""Fine-tuning, snapshots of the averages, and the schedule that came with them."""

import shutil

import pytest
import safetensors.torch
import torch

from genk8s.terminal.run_summary import describe_run
from genk8s_trainers.config.schema import ScheduleConfig
from genk8s_trainers.engine.schedules import lr_factor
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inference.import_export import exported
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.inputs import check_inputs
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.forking import checkpoint_at, fork
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import StoreError
from genk8s_trainers.store.folder import FolderStore
from tests.support.programs import genk8s
from tests.support.training import TOY, train, undisturbed_weights, weights_of

SNAPSHOTS = ("checkpoint.snapshot_every=10", "checkpoint.keep_last=1", "checkpoint.keep_trail=false")
STILL = ("optim.lr=0", "train.steps=1", "train.seed=5")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("source"), *SNAPSHOTS)
    return Run(str(folder))


def same(ours, theirs):
    torch.testing.assert_close(dict(ours), dict(theirs), rtol=0, atol=0)


def steps(summary, kind):
    return [stored["step"] for stored in summary[kind]]


def test_snapshots_outlive_pruning_and_change_no_result(source):
    summary = summarize(source)
    assert (steps(summary, "checkpoints"), steps(summary, "snapshots")) == ([30], [10, 20, 30])
    assert "snapshots:   10, 20, 30" in describe_run(summary)
    assert {file.group for file in checkpoint_at(source, 10).files} == {"model", "derived"}
    assert summary["weights_sha256"] == undisturbed_weights()


def test_a_snapshot_samples_and_exports_as_the_checkpoint_of_its_step(source, location):
    train(location, *SNAPSHOTS, "train.stop_at=10")
    whole, snapshot = load_trained(Run(location)), load_trained(source, 10)
    same(snapshot.model.state_dict(), whole.model.state_dict())
    same(safetensors.torch.load(exported(snapshot)), safetensors.torch.load(exported(whole)))
    train(location, *SNAPSHOTS)
    same(read_weights(location, 20).content, read_weights(source.url, 20).content)
    with pytest.raises(UserError, match="only averaged weights"):
        load_trained(source, 10, ["sample.ema=false"])
    with pytest.raises(UserError, match="It has: 30; and snapshots of 10, 20, 30"):
        load_trained(source, 15)


def test_neither_a_fork_nor_a_resume_takes_a_snapshot_for_a_checkpoint(source, tmp_path):
    with pytest.raises(UserError, match=r"only a snapshot.*init.step=10"):
        fork(source, checkpoint_at(source, 10), find_family(TOY).resolve("demo"), Run(str(tmp_path / "fork")))
    assert not (tmp_path / "fork").exists()

    train(run := tmp_path / "run", *SNAPSHOTS, "train.stop_at=5")
    for kind in ("snapshots", "checkpoints"):
        shutil.copytree(f"{source.url}/snapshots", run / kind, dirs_exist_ok=True)
    train(run, *SNAPSHOTS)
    summary = summarize(Run(str(run)))
    assert (summary["attempts"][1]["start_step"], summary["weights_sha256"]) == (5, undisturbed_weights())
    assert [(stored["step"], stored["attempt"]) for stored in summary["snapshots"]] == [(10, 2), (20, 2), (30, 2)]


def test_a_snapshot_that_fails_is_counted_and_cleared_and_the_checkpoint_stands(tmp_path, monkeypatch):
    def write(store, key, content, real=FolderStore.write):
        if key.startswith("snapshots/0000000010") and "derived" in key:
            raise StoreError("The disk is full.")
        real(store, key, content)

    monkeypatch.setattr(FolderStore, "write", write)
    train(tmp_path, "checkpoint.snapshot_every=10")
    summary = summarize(Run(str(tmp_path)))
    assert (steps(summary, "checkpoints"), steps(summary, "snapshots")) == ([10, 20, 30], [20, 30])
    assert summary["checkpoint_failures"] == 1
    assert not list(tmp_path.glob("snapshots/0000000010*/*"))


@pytest.mark.parametrize("step", [None, 10])
def test_fine_tuning_begins_at_step_0_from_the_averages(source, tmp_path, step):
    state = train(tmp_path, *STILL, f"init.path={source.url}", f"init.step={step}").training.state
    averages = read_weights(source.url, step).content
    same(state.groups["model"], averages)
    same(state.groups["ema"], {name: averages[name] for name in state.groups["ema"]})
    assert state.step == state.groups["optimizer"]["layers.0.weight.step"] == 1


def test_the_first_weights_are_needed_only_until_the_first_checkpoint(source, tmp_path):
    (file := tmp_path / "first.safetensors").write_bytes(exported(load_trained(source)))
    run, start = tmp_path / "run", f"init.path={file}"
    train(run, start, "train.stop_at=10")
    file.unlink()
    config = find_family(TOY).resolve("demo", None, [start])
    check_inputs(config, Run(str(run)))
    with pytest.raises(UserError, match=r"nothing at .*first.safetensors.*init.path"):
        check_inputs(config, Run(str(tmp_path / "new")))
    train(run, start)
    train(tmp_path / "whole", f"init.path={source.url}")
    assert weights_of(run) == weights_of(tmp_path / "whole") != undisturbed_weights()
    with pytest.raises(UserError, match=r"at step 30, so it would never read init.path"):
        train(run, f"init.path={source.url}")


def test_a_step_that_the_run_lacks_is_found_before_training(source):
    config = find_family(TOY).resolve("demo", None, [f"init.path={source.url}", "init.step=10"])
    check_inputs(config)
    config.init.step = 15
    with pytest.raises(UserError, match="no good checkpoint of step 15"):
        check_inputs(config)


def test_a_fork_refuses_first_weights_that_it_would_not_read(source, tmp_path):
    config = find_family(TOY).resolve("demo", None, ["init.path=other"])
    with pytest.raises(UserError, match=r"never reads init.path"):
        fork(source, checkpoint_at(source, None), config, Run(str(tmp_path)))


def test_fine_tuning_warns_if_the_data_give_other_derived_state(source, tmp_path, caplog, monkeypatch):
    train(tmp_path / "same", "train.steps=1", f"init.path={source.url}")
    assert "came with another" not in caplog.text
    other = {name: tensor + 1 for name, tensor in read_weights(source.url).derived.items()}
    monkeypatch.setattr(find_family(TOY).load_task(), "derive", lambda _: other)
    train(tmp_path / "other", "train.steps=1", f"init.path={source.url}")
    assert "came with another" in caplog.text


def test_ranks_share_the_first_weights_and_a_snapshot(source, tmp_path):
    settings = ("train.exact=true", "train.steps=4", "checkpoint.snapshot_every=2", f"init.path={source.url}")
    train(tmp_path / "alone", *settings)
    genk8s("run", TOY, "--out", tmp_path / "two", "--procs", 2, *settings)
    same(read_weights(str(tmp_path / "two"), 2).content, read_weights(str(tmp_path / "alone"), 2).content)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["width=8"], "does not fit the model"),
        (["init.step=15"], "no good checkpoint of step 15"),
        (["init.path=null", "init.step=10"], "needs a run"),
        ([f"init.path={__file__}", "init.step=10"], "is not a run"),
    ],
)
def test_first_weights_that_do_not_fit_are_refused(source, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, f"init.path={source.url}", *overrides)


def test_the_inverse_square_root_falls_from_the_end_of_the_warm_up_unless_told():
    def factors(**settings):
        return [lr_factor(ScheduleConfig("inverse_sqrt", **settings), step, 10, 1) for step in (0, 2, 4, 16, 64)]

    assert factors(warmup_steps=4) == [0, 0.5, 1, 0.5, 0.25]
    assert factors(decay_after=16) == [1, 1, 1, 1, 0.5]
