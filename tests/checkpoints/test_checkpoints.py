import dataclasses
import hashlib
import json
import time

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.checkpoints.save import Writer
from genk8s_trainers.checkpoints.shards import StagingBuffer, plan_shards, weights_sha256
from genk8s_trainers.engine import save_stats
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Failure, SupersededError
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import GaveUpError, begin_attempt
from genk8s_trainers.runs.forking import fork
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store import DamagedError
from tests.support.training import TOY, train, undisturbed_weights, weights_of

TYPES = st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool])


def steps_of(location):
    return sorted(manifest.step for manifest in Run(str(location)).checkpoints.good())


def claim(run, job="job"):
    return begin_attempt(run, "toy", find_family(TOY).resolve("demo"), job, 1, time.time())


@given(st.lists(st.tuples(TYPES, st.lists(st.integers(0, 5), max_size=3)), min_size=1, max_size=6))
def test_the_safetensors_library_reads_a_snapshot(kinds):
    tensors = {f"t{n}é": (torch.rand(shape) * 9).to(dtype).transpose(0, -1) for n, (dtype, shape) in enumerate(kinds)}
    (buffer,) = map(StagingBuffer, plan_shards({"model": tensors}, 1))
    buffer.fill()
    read = safetensors.torch.load(bytes(buffer.content))
    torch.testing.assert_close(read, tensors, rtol=0, atol=0)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=200), st.integers(1, 16))
def test_every_tensor_is_in_one_shard_and_ranks_share_the_work(mebibytes, ranks):
    tensors = {str(n): torch.empty(size * 2**20, dtype=torch.uint8, device="meta") for n, size in enumerate(mebibytes)}
    shards = plan_shards({"model": tensors}, ranks)
    assert [name for shard in shards for name in shard.tensors] == list(tensors)
    loads = [sum(shard.bytes for shard in shards if shard.rank == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(shard.bytes for shard in shards)


def test_the_hash_is_that_of_the_stored_weights(tmp_path):
    model = train(tmp_path).training.model
    (file,) = tmp_path.glob("checkpoints/*/model-*.safetensors")
    stored = safetensors.torch.load_file(file)
    torch.testing.assert_close(stored, dict(model.state_dict()))
    digests = {name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for name, tensor in stored.items()}
    assert weights_of(tmp_path) == weights_sha256(digests)


def test_pruning_keeps_the_newest_and_the_milestones(location):
    train(
        location,
        "checkpoint.every_steps=2",
        "checkpoint.keep_last=1",
        "checkpoint.keep_trail=false",
        "checkpoint.keep_every=12",
        "checkpoint.keep_steps=5",
    )
    assert steps_of(location) == [5, 12, 24, 30]
    assert len(Run(location).store.children("checkpoints/")) == 4


def test_a_save_falls_due_by_time(tmp_path):
    train(tmp_path, "checkpoint.every_seconds=0.001", "checkpoint.keep_last=30")
    assert len(steps_of(tmp_path)) > 3


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {"changed": flip, "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]), "gone": lambda p: p.unlink()}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["manifest.json", "derived-*", "ema-*"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage, name):
    train(tmp_path, "checkpoint.keep_steps=10", "train.stop_at=20")
    DAMAGES[damage](next(tmp_path.glob(f"checkpoints/0000000020-*/{name}")))
    assert train(tmp_path).training.restored.step == 10
    assert weights_of(tmp_path) == undisturbed_weights()


def test_pruning_never_counts_a_damaged_checkpoint_as_one_to_keep(tmp_path):
    train(tmp_path, "train.stop_at=10")
    train(tmp_path, "train.stop_at=20")
    next(tmp_path.glob("checkpoints/0000000020-*/model-*")).unlink()
    Run(str(tmp_path)).checkpoints.prune(keep_last=1)
    assert steps_of(tmp_path) == [10]
    assert [damaged["step"] for damaged in summarize(Run(str(tmp_path)))["damaged_checkpoints"]] == [20]


def test_a_run_whose_only_checkpoint_is_damaged_waits_for_it_to_be_put_back(tmp_path):
    train(tmp_path, "train.stop_at=10")
    flip(file := next(tmp_path.glob("checkpoints/*/model-*")))
    with pytest.raises(UserError, match="No checkpoint of this run is whole"):
        train(tmp_path)
    flip(file)
    assert train(tmp_path).training.restored.step == 10
    assert steps_of(tmp_path) == [10, 30]


def test_stray_files_in_a_run_change_nothing(tmp_path):
    train(tmp_path, "train.stop_at=10", "preview.every_steps=5")
    for folder in [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_dir())]:
        for file in [path for path in folder.iterdir() if path.is_file()]:
            (folder / f"._{file.name}").write_bytes(b"\0\5\26\7")
        (folder / ".DS_Store").write_bytes(b"\0\0\0\1")
    train(tmp_path)
    run = Run(str(tmp_path))
    assert weights_of(tmp_path) == undisturbed_weights()
    assert [row["step"] for row in run.history()] == list(range(1, 31))
    assert [len(files) for files in run.previews().values()] == [1] * 6


def test_a_writer_that_passed_its_check_just_before_a_takeover_cannot_commit(location, monkeypatch):
    train(location, "train.stop_at=3")
    run = Run(location)
    late = dataclasses.replace(run.checkpoints.good()[0], step=9, files=[])
    run.store.write(late.folder + "model-00000.safetensors", b"")
    claim(run)
    monkeypatch.setattr(Attempt, "check_current", lambda _: None)
    with pytest.raises(SupersededError):
        run.checkpoints.commit(late)
    assert steps_of(location) == [3]


def test_only_faults_use_up_retries(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "a-secret-token")
    run = Run(str(tmp_path))
    for cause in [Cause.PREEMPTED, Cause.RESIZED, Cause.NODE_LOST] * 4 + [Cause.ERROR, Cause.HANG, Cause.CRASH]:
        claim(run).end(cause, Failure(f"{cause} with a-secret-token"))
    with pytest.raises(GaveUpError, match=r"3 times.*error with \*\*\*"):
        claim(run)
    assert claim(run, "a new submission").number == 16


def test_a_run_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 2, "family": "toy"}))
    with pytest.raises(UserError, match="Upgrade genk8s"):
        train(tmp_path)


def test_a_fork_that_broke_off_does_not_train_from_scratch_and_can_be_made_again(tmp_path):
    config = train(tmp_path / "a", "train.stop_at=10").training.config
    source, target = Run(str(tmp_path / "a")), Run(str(tmp_path / "b"))
    flip(file := next(tmp_path.glob("a/checkpoints/*/optimizer-*")))
    with pytest.raises(DamagedError):
        fork(source, source.checkpoints.good()[0], config, target)
    with pytest.raises(UserError, match="did not finish"):
        train(tmp_path / "b")
    flip(file)
    fork(source, source.checkpoints.good()[0], config, target)
    assert train(tmp_path / "b").training.restored.step == 10


def test_any_exception_in_an_upload_is_a_failed_save(tmp_path, monkeypatch, caplog):
    upload = Writer.upload
    monkeypatch.setattr(Writer, "upload", lambda self, step, *more: upload(self, step, *more) if step > 5 else 1 / 0)
    train(tmp_path, "checkpoint.keep_steps=[5,10]")
    assert steps_of(tmp_path) == [10, 30]
    assert "CHECKPOINT OF STEP 5 FAILED. ZeroDivisionError" in caplog.text


def test_a_job_saves_early_until_it_knows_that_it_can(tmp_path, monkeypatch):
    monkeypatch.setattr(save_stats, "FIRST_SAVE_SECONDS", 0.0)
    train(tmp_path, "checkpoint.every_seconds=0", "checkpoint.keep_last=30")
    assert steps_of(tmp_path) == [1, 30]
