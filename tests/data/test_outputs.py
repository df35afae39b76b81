"""Runs, samples, prepared data and caches inside a data folder are not data."""

import pytest

from genk8s_trainers.data import Source
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from genk8s_trainers.store.ledger import Ledger
from tests.data.preparing import grey, prepare, write_files
from tests.data.test_sources import zipped
from tests.store.test_ledger import draw, files_in
from tests.support.painter import PAINTER, write_images
from tests.support.training import train

USERS = {
    "cats/a.png": grey(1),
    "dogs/b.png": grey(2),
    "dogs/run.json": b'{"by": "another tool"}',
    "dogs/previews/c.png": grey(3),
    "offline-run-1.png": grey(4),
}


def names(source):
    return [file.name for file in Source(str(source)).files((), list)]


@pytest.fixture(scope="module")
def littered(tmp_path_factory):
    """All the files of a folder with the user's data and each kind of our output."""
    folder, images = tmp_path_factory.mktemp("data"), write_images(tmp_path_factory.mktemp("source") / "in", 20)
    write_files(folder, USERS)
    for out in ("runs/a", "."):
        train(folder / out, f"data.path={images}", "train.steps=2", "preview.every_steps=1", family=PAINTER)
    assert list(folder.glob("previews/*/*.png"))
    prepare(images, folder / "prepared")
    for out in (".", "cats", "drawn/a-2"):
        draw(open_store(str(folder / out)), {"0.png": grey(5), "part/1.png": grey(6)})
    Ledger(open_store(str(folder / "killed"))).write([("0.png", grey(7))])
    write_files(folder, {"wandb/offline-run-1/files/a.png": grey(8), "hub/CACHEDIR.TAG": b"", "hub/a.png": grey(9)})
    store = open_store(str(folder))
    return {key: store.read(key) for key in store.sizes()}


@pytest.mark.parametrize("is_packed", [False, True])
def test_only_the_users_files_are_listed(littered, location, is_packed):
    store = open_store(location)
    for key, content in ({"all.zip": zipped(littered)} if is_packed else littered).items():
        store.write(key, content)
    found = Source(location).files((), lambda files: [file for file in files if file.suffix != ".zip"])
    assert [file.name for file in found] == sorted(USERS)


@pytest.mark.parametrize("cache", ["cache", "."])
def test_the_cache_and_new_output_do_not_change_the_identity(tmp_path, monkeypatch, cache):
    def identity():
        (source := Source(str(tmp_path))).files({".png"})
        return source.identity

    write_files(tmp_path, USERS)
    before = identity()
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / cache))
    write_files(tmp_path / cache, {"inputs/0123/a.png": grey(5)})
    draw(open_store(str(tmp_path / "drawn")), {"0.png": grey(6)})
    assert identity() == before


def test_a_draw_that_is_given_by_itself_is_data(tmp_path):
    draw(store := open_store(str(tmp_path / "samples/a")), {"0.png": grey(1), "1.png": grey(2)})
    assert names(store.url) == ["0.png", "1.png"]
    (tmp_path / "a.zip").write_bytes(zipped({f"a/{key}": store.read(key) for key in store.sizes()}))
    assert len(Source(str(tmp_path / "a.zip")).files({".png"})) == 2
    draw(open_store(str(tmp_path / "samples/b")), {"0.png": grey(1)})
    with pytest.raises(UserError, match="only samples"):
        names(tmp_path / "samples")
    store.write("1.png", b"the user's own")
    assert names(store.url) == ["1.png"]


def test_preparing_deletes_only_its_own_leftovers(tmp_path, location):
    store = open_store(location)
    users = {"shards/mine.bin": b"1", "work/notes.txt": b"2"}
    ours = {"shards/train-00007-000-0123456789ab.bin": b"3", "work/0123456789abcdef/done/00007": b"4"}
    for key, content in ({"genk8s-prepare.json": b"{}"} | users | ours).items():
        store.write(key, content)
    prepare(write_files(tmp_path / "source", USERS), location)
    assert users.items() <= files_in(store).items() and not ours.keys() & files_in(store).keys()
