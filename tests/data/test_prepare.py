"""Preparing survives broken files, interruptions and company."""

import json
import multiprocessing
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from genk8s_trainers.config import Config, DataConfig
from genk8s_trainers.data import PreparedData, open_data
from genk8s_trainers.data import prepare as preparing
from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import work_queue
from tests.data.preparing import contents, grey, prepare, write_files
from tests.support.painter import PAINTER, write_images
from tests.support.programs import invoke, program
from tests.support.training import TOY, train, weights_of


@pytest.fixture
def source(tmp_path, monkeypatch):
    """Ten parts of four images."""
    monkeypatch.setattr(preparing, "MIN_PART_ITEMS", 4)
    return write_files(tmp_path / "source", {f"{n // 20}/{n:02}.png": grey(n) for n in range(40)})


ALL = [(n, n // 20) for n in range(40)]


class Counting(PicturePreparer):
    def __init__(self, stop_at=None):
        super().__init__()
        self.loaded, self.stop_at = [], stop_at

    def load(self, item):
        if item.name == self.stop_at:
            raise KeyboardInterrupt
        self.loaded.append(item.name)
        return super().load(item)


def test_a_broken_image_is_named_skipped_and_counted(source, tmp_path):
    write_files(source, {"0/03.png": grey(3)[:50], "1/33.png": b""})
    assert contents(prepare(source, tmp_path / "data").train) == [pair for pair in ALL if pair[0] not in (3, 33)]
    broken = json.loads((tmp_path / "data/broken.json").read_text())["broken"]
    assert [item["name"] for item in broken] == ["0/03.png", "1/33.png"]
    assert json.loads((tmp_path / "data/genk8s-data.json").read_text())["broken"] == 2


def test_too_many_stop_the_job_early_and_it_runs_once_they_are_mended(source, tmp_path):
    write_files(source, {f"0/{n:02}.png": b"junk" for n in (1, 5, 9)})
    with pytest.raises(UserError, match=r"3 of the 40.*0/01\.png.*data\.max_broken"):
        prepare(source, tmp_path / "data", preparer := Counting())
    assert len(preparer.loaded) <= 12
    write_files(source, {f"0/{n:02}.png": grey(n) for n in (1, 5, 9)})
    assert contents(prepare(source, tmp_path / "data").train) == ALL
    assert len(list((tmp_path / "data/shards").iterdir())) == 10


def test_an_interrupted_job_redoes_only_its_part(source, location):
    with pytest.raises(KeyboardInterrupt):
        prepare(source, location, Counting(stop_at="1/26.png"))
    with pytest.raises(UserError, match="only partly prepared"):
        open_data(Config(data=DataConfig(path=location)), PicturePreparer())
    seen = []
    data = prepare(source, location, preparer := Counting(), lambda *progress: seen.append(progress))
    assert (contents(data.train), len(preparer.loaded)) == (ALL, 16)
    assert seen == sorted(seen) and seen[-1] == (40, 40)
    prepare(source, location, preparer := Counting())
    assert not preparer.loaded


def test_several_workers_share_the_parts_and_get_the_same_data(source, location, tmp_path):
    preparers = [Counting() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda preparer: prepare(source, location, preparer), preparers))
    assert {data.fingerprint for data in results} == {prepare(source, tmp_path / "alone").fingerprint}
    assert sum(len(preparer.loaded) for preparer in preparers) == 40


def test_other_data_and_other_files_are_never_overwritten(source, tmp_path):
    prepare(source, tmp_path / "data")
    with pytest.raises(UserError, match="other files or with other settings"):
        prepare(source, tmp_path / "data", PicturePreparer(2))
    assert contents(PreparedData(str(tmp_path / "data")).train) == ALL
    with pytest.raises(UserError, match="already holds other files"):
        prepare(source, source)


def test_new_files_move_no_sample_between_the_splits(source, tmp_path):
    before = set(contents(prepare(source, tmp_path / "before", held_out=0.3).held_out))
    write_files(source, {f"0/0{n}x.png": grey(100 + n) for n in range(10)})
    after = prepare(source, tmp_path / "after", held_out=0.3)
    assert 6 <= len(before) <= 18
    assert {pair for pair in contents(after.held_out) if pair[0] < 100} == before
    assert not before & set(contents(after.train))


def test_training_prepares_raw_data_and_refuses_changed_ones(tmp_path):
    source, run = write_images(tmp_path / "source", 30), tmp_path / "run"
    prepare(source, tmp_path / "data", PicturePreparer(8), held_out=0.05)
    train(tmp_path / "reference", f"data.path={tmp_path}/data", "train.stop_at=4", family=PAINTER)
    train(run, f"data.path={source}", "train.stop_at=2", family=PAINTER)
    train(run, f"data.path={tmp_path}/data", "train.stop_at=4", family=PAINTER)
    assert weights_of(run) == weights_of(tmp_path / "reference")

    (source / "red/00001.png").write_bytes((source / "red/00003.png").read_bytes())
    with pytest.raises(UserError, match=r"data\.allow_change"):
        train(run, f"data.path={source}", family=PAINTER)
    assert train(run, f"data.path={source}", "data.allow_change=true", family=PAINTER).training.state.step == 60


def test_the_command_goes_on_after_it_is_killed(bucket, proxy, tmp_path, monkeypatch):
    source, out = write_images(tmp_path / "my images", 1100), f"{bucket}/data/a b"
    (source / "red/cut.JPG").write_bytes(b"\xff\xd8\xff")

    def kill_in_the_second_part(exchange):
        if "train-00001" in exchange.path and process.poll() is None:
            process.kill()

    with subprocess.Popen([program("genk8s"), "prepare", PAINTER, source, "--out", out]) as process:
        proxy.rule = kill_in_the_second_part
    assert process.returncode == -signal.SIGKILL
    monkeypatch.setattr(work_queue, "STALE_SECONDS", 0.5)
    preparer = Counting()
    preparer.short_side = 8
    data = prepare(source, out, preparer, held_out=0.05)
    assert len(preparer.loaded) == 1101 - 1024

    result = invoke("prepare", PAINTER, source, "--out", tmp_path / "again", "--json")
    report = json.loads(result.stdout)
    assert (report["fingerprint"], report["broken"]) == (data.fingerprint, 1)
    assert report["train"] + report["held_out"] == 1100
    assert "red/cut.JPG" in result.stderr


def test_two_processes_prepare_what_one_does(tmp_path):
    source = write_images(tmp_path / "source", 2100, side=1)
    invoke("prepare", PAINTER, source, "--out", tmp_path / "two", "--procs", 2)
    assert not multiprocessing.active_children()
    alone = prepare(source, tmp_path / "one", PicturePreparer(8), held_out=0.05)
    assert PreparedData(str(tmp_path / "two")).fingerprint == alone.fingerprint


def test_a_family_without_a_preparer_says_so(tmp_path):
    with pytest.raises(UserError, match="toy has no preparer"):
        invoke("prepare", TOY, tmp_path, "--out", tmp_path / "data")
