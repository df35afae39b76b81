"""What starting and inspecting a run cost does not depend on its past."""

import dataclasses
import json
import time
import tracemalloc

from genk8s.report.page import render
from genk8s_trainers.family import find_family
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, AttemptProgress, Claim
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.summary import summarize
from genk8s_trainers.store.folder import FolderStore
from tests.support.training import TOY, train


def add_past(run, count):
    """Attempts that each kept a checkpoint, as a run stored without an index has them."""
    saved, config = run.checkpoints.newest(), dataclasses.asdict(find_family(TOY).resolve("demo"))
    for number in range(saved.attempt + 1, saved.attempt + 1 + count):
        attempt = Attempt(run.store, number)
        attempt.claim(Claim("old", 1, time.time(), time.time(), config, "0", str(number)))
        attempt.write_progress(AttemptProgress(time.time(), saved.step, saved.step, seconds={"useful": 1.0}))
        attempt.end(Cause.PREEMPTED)
        copy = dataclasses.replace(saved, attempt=number, keep=True)
        for file in saved.files:
            run.store.write(copy.folder + file.name, run.checkpoints.read_shard(saved, file))
        run.checkpoints.commit(copy)


def test_inspecting_and_resuming_take_no_more_requests_after_many_attempts(tmp_path, monkeypatch):
    requests = []
    for name in ("read", "sizes", "children"):
        real = getattr(FolderStore, name)
        monkeypatch.setattr(FolderStore, name, lambda *given, real=real: requests.append(given[1:]) or real(*given))

    def costs(count):
        out = tmp_path / str(count)
        train(out, "train.stop_at=5")
        add_past(Run(str(out)), count)
        unindexed = summarize(Run(str(out)))
        requests.clear()
        assert summarize(Run(str(out))) == unindexed
        assert len(unindexed["attempts"]) == len(unindexed["checkpoints"]) == count + 1
        inspecting = len(requests)
        train(out, "train.stop_at=6")
        return inspecting, len(requests) - inspecting

    (few_inspecting, few_resuming), (inspecting, resuming) = costs(15), costs(150)
    assert inspecting == few_inspecting < 40
    assert resuming < few_resuming + 10


def test_a_damaged_index_is_made_again_and_damage_behind_it_is_seen(tmp_path):
    train(tmp_path, "train.stop_at=5")
    add_past(Run(str(tmp_path)), 15)
    whole = summarize(Run(str(tmp_path)))
    for index in tmp_path.glob("index/*"):
        index.write_bytes(index.read_bytes()[:-20] + bytes(20))
    assert summarize(Run(str(tmp_path))) == whole
    next(tmp_path.glob("checkpoints/*-000002/model-*")).unlink()
    assert len(summarize(Run(str(tmp_path)))["damaged_checkpoints"]) == 1


def test_a_report_needs_no_more_memory_for_a_longer_history(tmp_path):
    def peak(parts):
        train(out := tmp_path / str(parts), "train.steps=1")
        for part in range(parts):
            rows = (json.dumps({"step": 1000 * part + n, "loss": 1e6 if n == part == 7 else 1.0}) for n in range(1000))
            (out / f"attempts/000001/history/{part:06d}.jsonl").write_text("\n".join(rows))
        tracemalloc.start()
        try:
            # The spike is the highest value of its point.
            assert ",1000000.0]" in render([Run(str(out))])
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(64) < peak(16) + 2**20


def test_history_can_be_read_from_a_step_on(tmp_path):
    for stop in (10, 20, 30):
        train(tmp_path, f"train.stop_at={stop}")
    run = Run(str(tmp_path))
    for after in (0, 9, 10, 25, 30):
        assert list(run.stream_history(after)) == run.history()[after:]
