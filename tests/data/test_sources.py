"""The same images give the same data however they are packed, and a bad archive is refused."""

import gzip
import io
import tarfile
import unicodedata
import zipfile

import pytest

from genk8s_trainers.data import archives
from genk8s_trainers.errors import UserError
from genk8s_trainers.store import open_store
from tests.data.preparing import contents, grey, prepare, write_files

FILES = {"café au lait/a b.PNG": grey(10), "café au lait/deep/b.png": grey(20), "tea/[1].JPG": grey(30)}
STRAYS = {".DS_Store": b"x", "tea/._[1].JPG": b"x", "__MACOSX/tea/c.png": b"x", "tea/Thumbs.db": b"x", "read.txt": b"x"}
EXPECTED = [(10, 0), (20, 0), (30, 1)]


def tarred(files, mode="w"):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def zipped(files, method=zipfile.ZIP_DEFLATED):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return packed.getvalue()


def renamed(rename):
    return {rename(name): content for name, content in reversed((FILES | STRAYS).items())}


def of_class(name):
    return {key.partition("/")[2]: content for key, content in FILES.items() if key.startswith(name)}


PACKINGS = {
    "folder": FILES | STRAYS,
    "in a folder": renamed(lambda name: f"export/all/{name}"),
    "macOS accents": renamed(lambda name: unicodedata.normalize("NFD", name)),
    "tar": {"all.tar": tarred(renamed(lambda name: f"./{name}"))},
    "tar.gz": {"ALL.TGZ": tarred(renamed(lambda name: f"pictures/{name}"), "w:gz")},
    "tar.xz": {"all.tar.xz": tarred(FILES, "w:xz")},
    "zip": {"all.ZIP": zipped(FILES | STRAYS)},
    "Windows zip": {"all.zip": zipped(renamed(lambda name: name.replace("/", "\\")), zipfile.ZIP_STORED)},
    "an archive a class": {"café au lait.zip": zipped(of_class("caf")), "tea.tar": tarred(of_class("tea"))},
    "ImageNet": {"train.tar": tarred({f"{name}.tar": tarred(of_class(name)) for name in ("tea", "café au lait")})},
    "unpacked beside its zip": FILES | {"all.zip": zipped(FILES)},
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_every_packing_gives_the_same_data(packing, location, tmp_path):
    files, store = PACKINGS[packing], open_store(location)
    for name, content in files.items():
        store.write(name, content)
    data = prepare(f"{location}/{next(iter(files))}" if len(files) == 1 else location, tmp_path / "data")
    assert (contents(data.train), data.info["classes"]) == (EXPECTED, ["café au lait", "tea"])
    assert data.fingerprint == prepare(write_files(tmp_path / "clean", FILES), tmp_path / "reference").fingerprint


def test_train_and_val_folders_are_the_split(tmp_path):
    files = {"Train/a/1.png": grey(1), "Train/b/2.png": grey(2), "val/b/3.png": grey(3)}
    data = prepare(write_files(tmp_path / "source", files), tmp_path / "data", held_out=0.9)
    assert (contents(data.train), contents(data.held_out)) == ([(1, 0), (2, 1)], [(3, 1)])


SPLIT = {"train/a/1.png": grey(1), "train/b/2.png": grey(2), "val/b/3.png": grey(3)}


@pytest.mark.parametrize(
    "packed",
    [
        {"train.zip": SPLIT},
        {"val.zip": SPLIT},
        {
            "train.zip": {"train/a/1.png": grey(1), "train/b/2.png": grey(2), "README.txt": b"x"},
            "val.zip": {"b/3.png": grey(3)},
        },
    ],
)
def test_an_archive_named_like_a_split_keeps_the_split(packed, tmp_path):
    source = write_files(tmp_path / "source", {name: zipped(files) for name, files in packed.items()})
    data = prepare(source, tmp_path / "data")
    assert data.info["classes"] == ["a", "b"]
    assert (contents(data.train), contents(data.held_out)) == ([(1, 0), (2, 1)], [(3, 1)])


def test_images_beside_the_splits_are_refused_but_trains_are_a_class(tmp_path):
    with pytest.raises(UserError, match="The folder 'Docs'"):
        prepare(write_files(tmp_path / "source", SPLIT | {"Docs/plot.png": grey(9)}), tmp_path / "data")
    source = write_files(tmp_path / "vehicles", {"train/1.png": grey(1), "car/2.png": grey(2)})
    assert prepare(source, tmp_path / "data").info["classes"] == ["car", "train"]


def test_a_test_folder_without_classes_leaves_the_split_to_the_setting(tmp_path):
    files = {f"train/{'ab'[value % 2]}/{value}.png": grey(value) for value in range(20)} | {"test/x.png": grey(99)}
    data = prepare(write_files(tmp_path / "source", files), tmp_path / "data", held_out=0.5)
    assert 5 <= len(data.held_out) <= 15
    assert sorted(contents(data.train) + contents(data.held_out)) == [(value, value % 2) for value in range(20)]


def test_a_link_back_up_is_not_followed_for_ever(tmp_path):
    source = write_files(tmp_path / "source", FILES)
    (source / "tea/loop").symlink_to(source)
    assert contents(prepare(source, tmp_path / "data").train) == EXPECTED


@pytest.mark.parametrize("pack", [tarred, zipped])
@pytest.mark.parametrize("name", ["../out.png", "a/../../out.png", "/out.png", "C:\\out.png", "..\\out.png"])
def test_a_member_that_escapes_is_refused(pack, name, tmp_path):
    source = write_files(tmp_path / "source", {"all.zip": pack(FILES | {name: grey(1)})})
    with pytest.raises(UserError, match=r"out\.png.* points outside"):
        prepare(source, tmp_path / "data")
    assert [path.name for path in tmp_path.rglob("*")] == ["source", "all.zip"]


@pytest.mark.parametrize(
    "content",
    [tarred(FILES)[:2048], tarred(FILES)[:1600], tarred(FILES, "w:gz")[:-30], zipped(FILES)[:-30], b"<html>", b""],
    ids=range(6),
)
def test_an_archive_that_is_cut_short_is_refused(content, tmp_path):
    with pytest.raises(UserError, match=r"all\.tar is not a whole"):
        prepare(write_files(tmp_path / "source", {"all.tar": content}), tmp_path / "data")


def test_an_archive_that_unpacks_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "MAX_EXPANSION", 2)
    source = write_files(tmp_path / "source", {"all.tgz": gzip.compress(bytes(2**20)) * 10_000})
    with pytest.raises(UserError, match="times its size"):
        prepare(source, tmp_path / "data")


def test_a_source_without_images_says_what_it_holds(location, tmp_path):
    with pytest.raises(UserError, match="nothing at"):
        prepare(location, tmp_path / "data")
    open_store(location).write("a/1.MOV", b"x")
    with pytest.raises(UserError, match=r"1 \.mov.*\.jpg"):
        prepare(location, tmp_path / "data")
