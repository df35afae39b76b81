"""Which states of a script's output are stored and restored. No script runs here: the tests write the files."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from genk8s_trainers.errors import UserError
from genk8s_trainers.launcher.script.committer import Committer, NodeReport, begin_version
from genk8s_trainers.launcher.script.folder import OutputFolder
from genk8s_trainers.launcher.script.uploader import Uploader
from genk8s_trainers.launcher.script.watcher import Look, Rest, Stamp, Watcher
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import Attempt, Claim, SupersededError
from genk8s_trainers.runs.output import PART_BYTES, PARTS
from genk8s_trainers.store import DamagedError
from tests.support.programs import ROOT, invoke


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Nodes:
    """One attempt's folders. Each `store` is a moment at which all of them are at rest."""

    def __init__(self, run, home, number, count=1):
        run.create("train.py")
        Attempt(run.store, number).claim(Claim("job", count, 0, 0, {}, "1", "nonce"))
        base = begin_version(run.output, number)
        self.folders = [OutputFolder(home / f"{number}-{node}") for node in range(count)]
        for folder in self.folders:
            folder.restore(run.output, base.files)
        self.uploaders = [Uploader(run.store, f, base, node, threading.Event()) for node, f in enumerate(self.folders)]
        self.committer, self.clock = Committer(run.output, base, count, 300), 0
        self.watchers = [Watcher(0, folder.scan(), 0) for folder in self.folders]

    def write(self, files, node=0):
        for name, content in files.items():
            (path := self.folders[node].path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
            self.clock += 1
            os.utime(path, (self.clock, self.clock))

    def remove(self, name, node=0):
        shutil.rmtree(path) if (path := self.folders[node].path / name).is_dir() else path.unlink(missing_ok=True)

    def look(self, unfinished=()):
        self.clock += 1
        for folder, watcher in zip(self.folders, self.watchers, strict=True):
            watcher.look(self.clock, folder.scan(), dict.fromkeys(unfinished, False), True)

    def store(self, unfinished=(), has_finished=False):
        self.look(unfinished)
        for watcher, uploader in zip(self.watchers, self.uploaders, strict=True):
            assert uploader.upload(Look(watcher.stamps, set(unfinished), set(), Rest(0, 0), emptied=watcher.emptied))
        self.committer.commit([NodeReport([(u.number, 0, 0)], has_finished, has_finished) for u in self.uploaders])
        return sorted(self.committer.version.files)


@pytest.fixture
def run(tmp_path):
    return Run(str(tmp_path / "run"))


def test_every_node_gets_back_what_all_wrote(location, tmp_path):
    run, large = Run(location), os.urandom(PART_BYTES + 5)
    first = Nodes(run, tmp_path, 1, count=2)
    first.write({"ckpt/model.pt": large, "ckpt/rng_0.pkl": b"0", "same.json": b"first", "empty": b""})
    first.write({"ckpt/rng_1.pkl": b"1", "same.json": b"second"}, node=1)
    (first.folders[0].path / "latest").symlink_to(first.folders[0].path / "ckpt")
    (first.folders[0].path / "outside").symlink_to(tmp_path)
    first.store()
    wanted = {
        "ckpt/model.pt": large,
        "ckpt/rng_0.pkl": b"0",
        "ckpt/rng_1.pkl": b"1",
        "same.json": b"first",
        "empty": b"",
    }
    for folder in Nodes(run, tmp_path, 2, count=2).folders:
        assert contents(folder.path) == wanted
        assert (folder.path / "latest").readlink() == Path("ckpt") and not (folder.path / "outside").exists()
        assert (folder.path / "ckpt/rng_0.pkl").stat().st_mtime == 2


def test_unchanged_and_renamed_files_are_not_uploaded_again_and_old_ones_are_deleted(run, tmp_path):
    first = Nodes(run, tmp_path, 1)
    first.write({"frozen.pt": b"frozen", "last.pt": b"one"})
    first.store()
    parts = set(run.store.children(PARTS))
    (first.folders[0].path / "frozen.pt").rename(first.folders[0].path / "base.pt")
    first.write({"last.pt": b"two"})
    assert first.store() == ["base.pt", "last.pt"]
    now = set(run.store.children(PARTS))
    assert (len(now), len(now & parts)) == (2, 1)
    second = Nodes(run, tmp_path, 2)
    second.write({"last.pt": b"two"})
    second.store()
    assert set(run.store.children(PARTS)) == now
    assert run.output.newest().advanced_in == 1


def test_half_a_save_does_not_replace_a_whole_one(run, tmp_path):
    nodes = Nodes(run, tmp_path, 1, count=2)
    nodes.write({"step_9/model.pt": b"9", "step_9/rng_0.pkl": b"9"})
    nodes.write({"step_9/rng_1.pkl": b"9"}, node=1)
    whole = nodes.store()
    nodes.remove("step_9")
    assert nodes.store() == whole
    nodes.write({"step_10/model.pt": b"10", "step_10/rng_0.pkl": b"10"})
    assert nodes.store() == whole
    nodes.write({"step_10/rng_1.pkl": b"10"}, node=1)
    assert nodes.store() == ["step_10/model.pt", "step_10/rng_0.pkl", "step_10/rng_1.pkl"]

    smaller = Nodes(run, tmp_path, 2)
    smaller.write({"step_11/model.pt": b"11"})
    assert "step_11/model.pt" not in smaller.store()
    smaller.write({"step_11/rng_0.pkl": b"11"})
    assert "step_11/model.pt" in smaller.store()
    smaller.write({"step_12/model.pt": b"12"})
    assert "step_12/model.pt" in smaller.store(has_finished=True)


@pytest.mark.parametrize("has_rested", [True, False])
def test_a_checkpoint_that_comes_and_goes_between_two_uploads_leaves_no_share_behind(run, tmp_path, has_rested):
    nodes = Nodes(run, tmp_path, 1, count=2)
    for step in range(1, 5):
        nodes.write({f"step_{step}/model.pt": b"%d" % step})
        nodes.write({f"step_{step}/rng_1.pkl": b"%d" % step}, node=1)
        nodes.remove(f"step_{step - 1}")
        nodes.look([] if has_rested else [f"step_{step}/model.pt"])
    assert nodes.store() == ["step_4/model.pt", "step_4/rng_1.pkl"]


def test_a_share_that_is_written_just_after_its_folder_was_deleted_is_kept(run, tmp_path):
    nodes = Nodes(run, tmp_path, 1, count=2)
    nodes.write({"latest/share_0.pt": b"old"})
    nodes.write({"latest/share_1.pt": b"old", "latest/extra.pt": b"old"}, node=1)
    nodes.store()
    nodes.remove("latest")
    nodes.write({"latest/share_1.pt": b"new"}, node=1)
    nodes.store()
    nodes.write({"latest/share_0.pt": b"new"})
    assert nodes.store() == ["latest/share_0.pt", "latest/share_1.pt"]


def test_renaming_a_temporary_folder_drops_no_share_of_another_node(run, tmp_path):
    nodes = Nodes(run, tmp_path, 1, count=2)
    for node in range(2):
        nodes.write({f"tmp-step_1/share_{node}.pt": b"new"}, node)
    nodes.look(["tmp-step_1/share_0.pt"])
    (nodes.folders[0].path / "tmp-step_1").rename(nodes.folders[0].path / "step_1")
    assert nodes.store() == ["step_1/share_0.pt", "tmp-step_1/share_1.pt"]


def test_only_a_moment_at_which_all_nodes_rested_is_stored(run, tmp_path):
    nodes = Nodes(run, tmp_path, 1, count=2)
    for node, uploader in enumerate(nodes.uploaders):
        nodes.write({f"share_{node}.pt": b"new"}, node)
        uploader.upload(Look(nodes.folders[node].scan(), set(), set(), Rest(0, 0)))
    quick = NodeReport([(0, 0, 10), (1, 13, 60)])
    nodes.committer.commit([NodeReport([(0, 0, 10)]), quick])
    assert run.output.newest().files == {}
    nodes.committer.commit([NodeReport([(0, 0, 10), (1, 50, 51)]), quick])
    assert list(run.output.newest().files) == ["share_0.pt", "share_1.pt"]


def test_an_open_file_keeps_its_earlier_copy_and_a_changing_one_stops_the_upload(run, tmp_path):
    nodes = Nodes(run, tmp_path, 1)
    nodes.write({"train.log": b"whole", "last.pt": b"1"})
    nodes.store()
    nodes.write({"train.log": b"whole, ha", "new.log": b"ha", "last.pt": b"2"})
    nodes.store(unfinished=["train.log", "new.log"])
    nodes.write({"last.pt": b"3"})
    look = Look(nodes.folders[0].scan(), set(), set(), Rest(0, 0))
    nodes.write({"last.pt": b"4 begins"})
    assert not nodes.uploaders[0].upload(look)
    nodes.folders[0].restore(run.output, run.output.newest().files)
    assert contents(nodes.folders[0].path) == {"train.log": b"whole", "last.pt": b"2"}


def test_a_superseded_attempt_changes_nothing(run, tmp_path):
    old = Nodes(run, tmp_path, 1)
    old.write({"last.pt": b"1"})
    old.store()
    Nodes(run, tmp_path, 2)
    old.write({"last.pt": b"zombie"})
    with pytest.raises(SupersededError):
        old.store()
    assert contents(Nodes(run, tmp_path, 3).folders[0].path) == {"last.pt": b"1"}


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from("abc"), st.sampled_from([b"x", b"y", None, "restart"]))))
def test_whatever_is_pruned_the_newest_version_restores(tmp_path_factory, actions):
    home = tmp_path_factory.mktemp("pruned")
    run, number, expected = Run(str(home / "run")), 1, {}
    nodes = Nodes(run, home, number, count=2)
    for node, name, content in actions:
        if content == "restart":
            nodes = Nodes(run, home, number := number + 1, count=2)
        elif content is None:
            nodes.remove(f"{name}{node}.pt", node)
            expected.pop(f"{name}{node}.pt", None)
        else:
            nodes.write({f"{name}{node}.pt": content}, node)
            expected[f"{name}{node}.pt"] = content
        nodes.store(has_finished=True)
    assert contents(Nodes(run, home, number + 1).folders[0].path) == expected


def rests(events, seconds):
    """The tenths of a second at which a rest begins. Each event is a file's time of opening, of closing, and name."""
    watcher, begun, last = Watcher(3, {}, 0), [], None
    for tick in range(seconds * 10):
        stamps = {name: Stamp(1, min(tick, end), 1) for start, end, name in events if start <= tick}
        watcher.look(tick / 10, stamps, {name: False for start, end, name in events if start <= tick < end}, True)
        if watcher.rest and watcher.rest is not last and stamps:
            begun.append(tick)
        last = watcher.rest
    return begun


def test_a_save_is_over_when_its_last_file_has_settled():
    assert rests([(10, 20, "a/model.pt"), (40, 600, "a/optimizer.pt")], 70) == [630]
    assert rests([(10 * n, 10 * n + 1, f"a/part_{n}.bin") for n in range(1, 7)], 12) == [91]
    assert rests([(10 * n, 10 * n + 1, f"step_5/model_{n}.bin") for n in range(1, 7)], 12) == [91]


def test_logs_and_other_files_that_stay_open_delay_no_save():
    assert rests([(0, 999, "events.out.tfevents.1"), (10, 20, "last.pt")], 10)[-1] == 50
    assert rests([(0, 999, "metrics.h5"), (400, 410, "last.pt")], 50)[-1] == 440


@pytest.mark.parametrize("name", ["last.pt", "step_{}.pt", "checkpoint-{}/model.bin"])
def test_a_script_that_saves_every_second_rests_between_its_saves(name):
    begun = rests([(10 * n, 10 * n + 1, name.format(n)) for n in range(1, 8)], 8)
    assert begun[-4:] == [45, 55, 65, 75]


def test_the_command_lists_and_fetches_and_replaces_nothing(tmp_path):
    run, to = shutil.copytree(ROOT / "tests/stored/script-run-v1", tmp_path / "run"), tmp_path / "to"
    assert json.loads(invoke("output", run, "--json").output) == {"epoch_2/model.pt": 7, "latest": 0, "train.log": 5}
    invoke("output", run, "epoch_2", "--to", to)
    assert contents(to) == {"epoch_2/model.pt": b"weights"}
    (to / "train.log").write_text("mine")
    with pytest.raises(UserError, match=r"train\.log exists"):
        invoke("output", run, "--to", to)
    assert (to / "train.log").read_text() == "mine"
    (to / "train.log").unlink()
    invoke("output", run, "--to", to)
    assert (to / "latest/model.pt").read_bytes() == b"weights"

    next((run / PARTS).iterdir()).write_text("damaged")
    with pytest.raises(DamagedError, match="missing or damaged"):
        invoke("output", run, "--to", tmp_path / "other")
    assert contents(tmp_path / "other") == {}
    version = run / Run(str(run)).output.newest().key
    version.write_text(version.read_text().replace("train.log", "../train.log"))
    with pytest.raises(DamagedError, match="within one folder"):
        invoke("output", run, "--to", tmp_path / "other")
