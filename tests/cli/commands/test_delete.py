"""`genk8s delete`."""

import os
import pty
import shutil

import pytest

from genk8s.commands import catalogue
from genk8s_trainers.batch.sample import Sample
from genk8s_trainers.batch.score import Score
from genk8s_trainers.batch.shared_job import StoredModel
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.deletion import delete_run, plan_deletion
from genk8s_trainers.runs.run import Outcome, StartupFailure
from genk8s_trainers.store import StoreError, open_store
from tests.cli.operate.manifests import job
from tests.support.programs import ROOT, assert_refused, genk8s, invoke
from tests.support.training import TOY, copy_run, train

MINE = (
    "notes.txt",
    "code/train.py",
    "jobs/todo.json",
    "jobs/a/report.json",
    "attempts/000001/logs/mine.log",
    "checkpoints/0000000030-000001/export-00000.safetensors",
    "evaluations/table.json",
    "previews/0000000030/annotated.txt",
    "samples/drawn/favourite.txt",
    "samples/drawn/part-00001/outputs.txt",
    "fork/run.json",
)


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    """A run with many kinds of file."""
    out = tmp_path_factory.mktemp("full")
    every = ("preview.every_steps=10", "eval.every_steps=10", "checkpoint.snapshot_every=10", "checkpoint.keep_every=2")
    train(out, *every, "checkpoint.keep_best=loss")
    run, model = Run(str(out)), StoredModel(str(out), None, ["sample.batch=2"], TOY)
    run.record_outcome("a job", Outcome(True, "done"))
    run.note_startup_failure("a job", StartupFailure("no", "host", 0.0))
    Sample(model, f"{out}/jobs/drawn", 4, f"{out}/samples/drawn")()
    Score(model, f"{out}/jobs/scored")()
    return out


def test_all_that_genk8s_wrote_goes(full, location, tmp_path):
    copy_run(full, location)
    text = invoke("delete", location, f"{location}/", "--yes").stdout
    assert all(
        f"  {part}  " in text for part in ("checkpoints", "snapshots", "samples", "previews", "records and logs")
    )
    assert open_store(location).sizes() == {}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [path.name for path in (ROOT / "tests/stored").glob("*run-v*")])
def test_runs_of_every_format_are_known_whole(name, tmp_path):
    assert plan_deletion(Run(str(shutil.copytree(ROOT / "tests/stored" / name, tmp_path / name)))).others == []


def test_a_users_files_stay_wherever_they_lie(full, location):
    store = copy_run(full, location)
    for key in MINE:
        store.write(key, b'{"mine": true}')
    assert f"Keeps {len(MINE)} files" in invoke("delete", location, "--yes").stdout
    assert sorted(store.sizes()) == sorted(MINE)


def test_no_link_is_followed_or_removed(full, tmp_path):
    run, outside = shutil.copytree(full, tmp_path / "run"), tmp_path / "outside"
    (outside / "empty").mkdir(parents=True)
    links = [run / "snapshots", run / "checkpoints/0000000002-000001", run / "attempts/000001/end.json"]
    for link in links:
        link.symlink_to(link.rename(outside / link.name))
    (run / "compiled").symlink_to(outside)
    before = sorted(outside.rglob("*"))
    invoke("delete", run, "--yes")
    assert sorted(outside.rglob("*")) == before
    assert {run / key for key in Run(str(run)).store.inventory()} == {*links, run / "compiled"}


def test_it_asks_and_without_a_terminal_refuses(full, tmp_path):
    run = shutil.copytree(full, tmp_path / "run")
    assert_refused(genk8s("delete", run, input="y\n", check=False), "--yes")
    for answer, code in ((b"\n", 1), (b"y\n", 0)):
        assert Run(str(run)).store.sizes() == Run(str(full)).store.sizes()
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        result = genk8s("delete", run, stdin=terminal, check=False)
        os.close(keyboard)
        os.close(terminal)
        assert (result.returncode, "Delete 1 run for good, and free" in result.stdout) == (code, True)
    assert not run.exists()


def test_a_run_that_is_live_or_in_use_or_has_changed_is_refused(tmp_path, bucket, monkeypatch):
    train(out := f"{bucket}/run", "train.stop_at=2")
    run = Run(out)
    planned = plan_deletion(run)
    with run.leases.held("a job"):
        for deleting in (lambda: invoke("delete", out, "--yes"), lambda: delete_run(planned)):
            with pytest.raises(UserError, match="is training"):
                deleting()
    train(out, "train.stop_at=4")
    with pytest.raises(UserError, match="has changed"):
        delete_run(planned)
    with pytest.raises(UserError, match="no run at"):
        invoke("delete", out, bucket, "--yes")
    monkeypatch.setattr(catalogue, "all_workloads", lambda *_: [job(run=f"{out}/", suspend=True).manifest])
    with pytest.raises(UserError, match="genk8s cancel a"):
        invoke("delete", out, "--yes", "--force")
    monkeypatch.setattr(catalogue, "all_workloads", lambda *_: [job(run=out, conditions=["Complete"]).manifest])
    run.checkpoints.hold(run.checkpoints.newest(), "a sampler")
    with pytest.raises(UserError, match="uses step 4"):
        invoke("delete", out, "--yes")
    assert [manifest.step for manifest in run.checkpoints.good()] == [4, 2]
    invoke("delete", out, "--yes", "--force")
    assert run.store.sizes() == {}


@pytest.mark.parametrize("broken_at", ["manifest.json", "outputs.txt", ".genk8s-samples.json", "run.json"])
def test_a_deletion_that_was_broken_off_leaves_no_run_to_train_and_is_finished_by_the_next(full, tmp_path, broken_at):
    run = Run(str(shutil.copytree(full, tmp_path / "run")))
    delete = run.store.delete

    def failing(keys):
        if keys[0].endswith(broken_at):
            raise StoreError("down")
        delete(keys)

    run.store.delete = failing
    with pytest.raises(StoreError):
        delete_run(plan_deletion(run))
    with pytest.raises(UserError, match="partly deleted"):
        train(run.url)
    assert "deleting" in invoke("runs", tmp_path).stdout
    invoke("delete", run.url, "--yes")
    assert not list(tmp_path.iterdir())
