"""What a new run in exact mode chooses, and then keeps."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family.run_spec import resolve_run_spec
from genk8s_trainers.runs.resuming import check_resumable
from tests.support.programs import genk8s, invoke
from tests.support.training import TOY, train

SUBMIT = ("submit", "randar", "--nodes", 4, "--gpus", 8, "--out", "s3://b/r", "--dry-run", "--image", "example.test/i")


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300))
def test_the_micro_batch_is_lowered_only_as_needed_to_give_each_rank_one(batch, preset, ranks):
    train = TrainConfig(global_batch=max(batch, ranks), micro_batch=preset, exact=True)
    did_fit = all(micro_batches_of(train, rank, ranks) for rank in range(ranks))
    train.cut_for(ranks)
    assert all(micro_batches_of(train, rank, ranks) for rank in range(ranks))
    assert (train.micro_batch == preset) if did_fit else (train.global_batch // ranks <= train.micro_batch < preset)


def test_the_main_command_is_accepted_unless_the_user_gives_a_micro_batch_that_does_not_fit():
    assert "PyTorchJob" in invoke(*SUBMIT, "--kind", "pytorchjob", "train.exact=true").stdout
    with pytest.raises(UserError, match="too few for 32 processes"):
        invoke(*SUBMIT, "--kind", "pytorchjob", "train.exact=true", "train.micro_batch=64")


def test_a_run_stores_its_choices_and_a_resume_on_another_machine_keeps_them(tmp_path, monkeypatch):
    (tmp_path / "settings.yaml").write_text("train: {exact: true, global_batch: 4, steps: 4}")
    command = ("run", TOY, "--out", tmp_path / "run", "--config", tmp_path / "settings.yaml")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    genk8s(*command, "--procs", 2, "train.stop_at=2")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    genk8s(*command)
    summary = json.loads(invoke("inspect", tmp_path / "run", "--json").stdout)
    assert (summary["settings"]["train.micro_batch"], summary["settings"]["train.threads"]) == (2, 3)
    assert (summary["step"], summary["changes"]) == (4, [])


def test_a_run_that_stored_no_threads_keeps_its_one_and_its_cut(tmp_path, monkeypatch):
    train(tmp_path, "train.exact=true", "train.stop_at=2")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    spec = resolve_run_spec(TOY, None, None, (), str(tmp_path))
    spec.fit_to_job(2, has_gpus=False)
    assert spec.config.train.threads is None
    with pytest.raises(UserError, match="too few for 8 processes"):
        spec.fit_to_job(8, has_gpus=False)
    spec.config.train.threads = 3
    with pytest.raises(UserError, match=r"train\.threads"):
        check_resumable(spec.open_run(), "toy", spec.config)
