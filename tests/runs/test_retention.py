"""Checkpoints outlast pruning, readers, and the loss of other parts of the run."""

import itertools
import math
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.batch.shared_job import SharedJob, StoredModel
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.interop.weights import read_weights
from genk8s_trainers.runs import Run, checkpoint_index
from genk8s_trainers.runs.checkpoint_index import CheckpointIndex, Entry, Info
from genk8s_trainers.runs.retention import surplus
from genk8s_trainers.runs.summary import summarize
from tests.support.training import TOY, train, undisturbed_weights, weights_of

ONLY_THE_NEWEST = ("checkpoint.keep_last=1", "checkpoint.keep_trail=false")


def kept_of(steps, keep_last, trouble_from=None, keep_trail=True):
    entries = []
    for number, step in enumerate(steps):
        known = trouble_from if trouble_from is not None and step > trouble_from else None
        entries.insert(0, Entry(step, 1, "checkpoints", {}, [], Info(0, 0, "", False, number == 0, known)))
        gone = surplus(entries, keep_last, keep_trail)
        entries = [entry for entry in entries if entry not in gone]
    return sorted(entry.step for entry in entries)


def steps_of(out, kind="checkpoints"):
    return [stored["step"] for stored in summarize(Run(str(out)))[kind]]


@given(st.integers(3, 400), st.integers(1, 4))
def test_the_trail_reaches_back_with_no_gap_longer_than_its_age_and_stays_short(saves, keep_last):
    kept = kept_of(range(1, saves + 1), keep_last)
    assert kept[0] <= 2
    assert kept[-min(keep_last, saves) :] == list(range(1, saves + 1))[-keep_last:]
    assert all(after - before <= max(1, saves - after) for before, after in itertools.pairwise(kept))
    assert len(kept) <= keep_last + 2 * math.log2(saves) + 1


@given(st.lists(st.integers(1, 30), min_size=2, max_size=60), st.integers(2, 4), st.data())
def test_the_last_checkpoint_from_before_the_trouble_stays(gaps, keep_last, data):
    steps = list(itertools.accumulate(gaps))
    trouble = data.draw(st.integers(steps[0], steps[-1]))
    assert max(step for step in steps if step <= trouble) in kept_of(steps, keep_last, trouble, keep_trail=False)


def test_a_run_keeps_a_trail_by_default(tmp_path):
    train(tmp_path, "checkpoint.every_steps=1")
    steps = steps_of(tmp_path)
    assert steps[0] == 2
    assert 5 < len(steps) < 12


@pytest.mark.parametrize(
    "lost",
    [
        ["checkpoints"],
        ["checkpoints/*/manifest.json"],
        ["checkpoints", "attempts"],
        ["checkpoints", "saved.json"],
        ["**/*.json"],
    ],
    ids=str,
)
def test_a_run_that_has_lost_its_checkpoints_never_starts_over(tmp_path, lost):
    train(tmp_path, "train.stop_at=10")
    for path in [path for pattern in lost for path in tmp_path.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    left = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match="has trained before"):
        train(tmp_path)
    assert sorted(tmp_path.rglob("*")) == left


def test_newer_work_whose_manifest_is_missing_stays_until_the_run_has_passed_it(tmp_path):
    train(tmp_path, "checkpoint.keep_steps=10", "train.stop_at=20")
    (manifest := next(tmp_path.glob("checkpoints/0000000020-*/manifest.json"))).unlink()
    assert summarize(Run(str(tmp_path)))["state"] == "interrupted"
    train(tmp_path, *ONLY_THE_NEWEST, "checkpoint.every_steps=1", "train.stop_at=15")
    assert list(manifest.parent.glob("model-*"))
    train(tmp_path)
    assert weights_of(tmp_path) == undisturbed_weights()
    assert not manifest.parent.exists()


def test_a_users_files_in_or_under_the_names_of_a_run_are_left_alone(tmp_path):
    train(tmp_path / "run", "train.stop_at=10")
    (note := next(tmp_path.glob("run/checkpoints/*")) / "converted.safetensors").write_text("mine")
    train(tmp_path / "run", *ONLY_THE_NEWEST)
    assert list(note.parent.iterdir()) == [note]
    (tmp_path / "project/previews").mkdir(parents=True)
    with pytest.raises(UserError, match="holds previews"):
        train(tmp_path / "project")


def test_a_checkpoint_is_not_pruned_under_a_command(location, monkeypatch):
    train(location, *ONLY_THE_NEWEST, "train.stop_at=10")
    read_shard = CheckpointIndex.read_shard

    def train_on_then_read(*arguments):
        monkeypatch.setattr(CheckpointIndex, "read_shard", read_shard)
        train(location, "train.stop_at=20")
        assert (steps_of(location), steps_of(location, "held_checkpoints")) == ([20], [10])
        return read_shard(*arguments)

    monkeypatch.setattr(CheckpointIndex, "read_shard", train_on_then_read)
    assert load_trained(Run(location), 10).step == 10
    train(location)
    assert len(Run(location).store.children("checkpoints/")) == 1


def test_a_reader_that_may_not_hold_takes_the_new_newest(tmp_path, monkeypatch):
    train(tmp_path, *ONLY_THE_NEWEST, "train.stop_at=10")

    def train_on_instead(*_):
        monkeypatch.undo()
        train(tmp_path)
        return "no-such-key"

    monkeypatch.setattr(CheckpointIndex, "hold", train_on_instead)
    assert load_trained(Run(str(tmp_path))).step == 30


def test_a_jobs_hold_outlasts_its_pods_and_ends_with_the_job_or_in_time(tmp_path, monkeypatch):
    train(tmp_path, *ONLY_THE_NEWEST, "train.stop_at=10")
    model, meeting = StoredModel(str(tmp_path), None, [], find_family(TOY).reference), f"{tmp_path}/jobs/one"

    def preempted(*_):
        raise SystemExit

    with pytest.raises(SystemExit):
        SharedJob(meeting).hold(model, preempted)
    train(tmp_path, "train.stop_at=20")
    assert SharedJob(meeting).hold(model, lambda trained, _: {"step": trained.step}) == {"step": 10}
    run = Run(str(tmp_path))
    run.checkpoints.hold(run.checkpoints.newest(), "killed", seconds=-checkpoint_index.JOB_HOLD_SECONDS)
    train(tmp_path)
    assert len(run.store.children("checkpoints/")) == 1


def test_a_checkpoint_that_another_run_refers_to_is_kept_for_good(tmp_path):
    train(tmp_path, *ONLY_THE_NEWEST, "train.stop_at=10")
    for _ in range(2):
        read_weights(str(tmp_path), keep=True)
    train(tmp_path)
    assert read_weights(str(tmp_path), 10).step == 10
    assert len(list(tmp_path.glob("checkpoints/*/hold-*"))) == 1
