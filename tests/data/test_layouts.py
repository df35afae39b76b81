"""A layout is read rightly or refused, and `prepare` shows how it was read."""

import json

import numpy as np
import pytest
from PIL import Image

from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import HELD_OUT, Source, sources
from genk8s_trainers.data.images import labelled_items
from genk8s_trainers.errors import UserError
from tests.data.preparing import encoded, grey, prepare, write_files
from tests.data.test_sources import tarred
from tests.support.painter import COLOURS, PAINTER, write_images
from tests.support.programs import invoke


def read(*locations, use="needed", **settings):
    """Each image's class, after `held out ` if it is, and what was passed over."""
    source = Source(*map(str, locations), settings=DataConfig(**settings))
    items, classes = labelled_items(source, use=use)
    found = {"held out " * (item.split == HELD_OUT) + classes[item.label] for item in items}
    return found, " ".join(source.passed_over)


def make(folder, paths):
    return write_files(folder, {f"{path}/{n}.png": grey(n) for path in paths.split() for n in range(3)})


def pets(*folders):
    return " ".join(f"{folder}/{name}" for folder in folders for name in ("cat", "dog"))


PETS = {"cat", "dog"}
SPLIT_PETS = PETS | {"held out cat", "held out dog"}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        *[
            (pets(*names.split()), SPLIT_PETS)
            for names in (
                "train dev",
                "Training EVAL",
                "train hold-out",
                "train2017 val2017",
                "training_set test_set",
                "trainset testset",
                "Training PublicTest PrivateTest",
                "ILSVRC2012_img_train ILSVRC2012_img_val",
                "train_256 val_large",
                "train/images val/images",
                "set1/train set1/test",
            )
        ],
        (pets("seg_train/seg_train", "seg_test/seg_test") + " seg_pred/seg_pred", SPLIT_PETS),
        ("cat/train cat/test dog/train dog/test", SPLIT_PETS),
        ("train/cat train/dog val/Cat val/DOG", SPLIT_PETS),
        ("trainA trainB testA testB", {"A", "B", "held out A", "held out B"}),
        (pets("train1", "train2"), PETS),
        (pets("val", "test"), PETS),
        ("train/cat/images train/dog/images val/images", PETS),
        ("train/train train/car test/train", {"train", "car", "held out train"}),
        ("bullet_train test_tube cat", {"bullet_train", "test_tube", "cat"}),
        ("a/abbey a/arena/indoor b/barn", {"abbey", "arena/indoor", "barn"}),
        ("train/images train/masks val/images val/masks", {"images", "held out images"}),
        ("with_masks without_masks", {"with_masks", "without_masks"}),
        ("DIV2K_train_HR DIV2K_train_LR_bicubic/X2 DIV2K_valid_HR DIV2K_valid_LR_unknown/X4", {".", "held out ."}),
        (pets("high_res", "Low-Res"), PETS),
    ],
)
def test_a_layout_is_read_rightly(paths, expected, tmp_path):
    assert read(make(tmp_path, paths))[0] == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("animals/cat animals/dog things/car", r"'animals/cat' and 'animals/dog'.*data\.class_depth=2"),
        (pets("train", "extra"), r"data\.class_depth"),
        (pets("seg_train", "seg_test", "more"), "The folder 'more'"),
        (pets("train", "val", "trainval"), "The folder 'trainval'"),
        ("bullet_train test_tube", "may be splits or classes"),
        (". cat", "3 images in no class folder"),
    ],
)
def test_a_layout_that_can_be_read_in_two_ways_is_refused(paths, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read(make(tmp_path, paths))


def test_the_depth_of_classes_can_be_given_and_does_not_matter_to_a_model_without_them(tmp_path):
    make(tmp_path, "animals/cat animals/dog things/car")
    assert read(tmp_path, class_depth=2)[0] == {"animals/cat", "animals/dog", "things/car"}
    assert read(tmp_path, class_depth=1)[0] == read(tmp_path, use="kept")[0] == {"animals", "things"}
    assert read(tmp_path, class_depth=0)[0] == {"."}


def test_numbered_archives_are_classes_only_on_request(tmp_path):
    write_files(tmp_path, {f"person_{n:03}.tar": tarred({"0.png": grey(n)}) for n in range(2)})
    assert (read(tmp_path)[0], read(tmp_path, class_depth=1)[0]) == ({"."}, {"person_000", "person_001"})


def test_a_cover_image_is_no_class_and_changes_nothing(tmp_path):
    clean = prepare(make(tmp_path / "a", pets("images")), tmp_path / "clean", held_out=0.3)
    write_files(tmp_path / "a", {"cover.png": grey(9)})
    assert read(tmp_path / "a") == (PETS, "1 image in no class folder, such as 'cover.png'")
    assert prepare(tmp_path / "a", tmp_path / "littered", held_out=0.3).fingerprint == clean.fingerprint


def photo(seed, side):
    rough = Image.fromarray(np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8))
    return encoded(rough.resize((side, side), Image.Resampling.BICUBIC))


def test_shrunken_copies_are_known_by_their_pictures(tmp_path):
    files = {f"{side}/{n // 1000:02}000/{n:05}.png": photo(n, side) for side in (16, 32, 64) for n in (0, 1, 1000)}
    items, classes = labelled_items(Source(str(write_files(tmp_path / "faces", files))))
    assert ([item.files[0].name[:3] for item in items], classes) == (["64/"] * 3, ["."])

    files = {f"{name}/{n}.png": photo(side + n, side) for name, side in (("cat", 16), ("dog", 64)) for n in range(3)}
    assert read(write_files(tmp_path / "pets", files)) == (PETS, "")

    files = {f"img_{n}_{kind}.png": grey(n) for n in range(3) for kind in ("HR", "LR")}
    items, _ = labelled_items(Source(str(write_files(tmp_path / "set5", files))))
    assert [item.name for item in items] == [f"img_{n}_HR.png" for n in range(3)]


@pytest.mark.parametrize(
    ("paths", "given", "expected"),
    [
        (pets("a", "b") + " b/fox", "a b", PETS | {"fox"}),
        (pets("train", "dev"), "train dev", SPLIT_PETS),
        (pets("a/train", "a/val") + " b/fox", "a b", SPLIT_PETS | {"fox"}),
        ("2023/cat 2024/cat 2024/dog", "2023/cat 2024/cat 2024/dog", PETS),
    ],
)
def test_several_sources_are_joined(paths, given, expected, tmp_path):
    make(tmp_path, paths)
    assert read(*(tmp_path / name for name in given.split()))[0] == expected


def test_a_source_is_not_read_twice(tmp_path):
    with pytest.raises(UserError, match="cat would be read twice"):
        read(make(tmp_path, "cat dog"), tmp_path / "cat")


def test_images_count_whatever_their_extension(tmp_path):
    files = {
        "a/1.png": grey(1),
        "a/1.CR2": b"raw",
        "a/download": grey(2),
        "b/3.png_large": grey(3),
        "b/notes": b"x" * 20,
    }
    source = write_files(tmp_path / "source", files | {"b/4.jxl": b"\xff\x0a", "b/5.NEF": grey(5)})
    with pytest.raises(UserError, match=r"2 of the 5 items.*images are not read"):
        prepare(source, tmp_path / "data")
    assert len(prepare(source, tmp_path / "data", max_broken=0.5).train) == 3


def test_the_command_shows_what_it_read_and_a_dry_run_prepares_nothing(tmp_path):
    sources = write_images(tmp_path / "train", 10), write_images(tmp_path / "a=b/dev", 4)
    write_files(sources[0], {"notes.pdf": b"x", "red/cut.png": b"x"})
    words = "prepare", PAINTER, *sources, "data.max_broken=0.2", "--out", tmp_path / "data"
    dry = json.loads(invoke(*words, "--dry-run", "--json").stdout)
    assert dry["source"]["images"] == {"train": 11, "held_out": 4}
    assert not (tmp_path / "data").exists()

    lines = [" ".join(line.split()) for line in invoke(*words).stdout.splitlines()]
    splits = "Splits: 10 images to train on, and 4 held out as the source says."
    assert {splits, "0 5 2 blue", "1 5 2 red", "Passed over: 1 other file (1 .pdf)."} <= set(lines)
    sheet = np.asarray(Image.open(tmp_path / "data/contact-sheet.png"))
    assert np.array_equal(sheet, np.asarray(Image.open(dry["contact_sheet"])))
    for colour in COLOURS.values():
        assert (np.abs(sheet.astype(int) - colour).max(2) < 40).mean() > 0.3


def test_a_dry_run_opens_only_some_shards_of_a_large_set(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "QUICK_BYTES", 0)
    write_files(
        tmp_path, {f"{split}-{n:03}.tar": tarred({"0.png": grey(n)}) for split in ("train", "val") for n in range(6)}
    )
    items, _ = labelled_items(source := Source(str(tmp_path), is_quick=True))
    assert sorted(item.split for item in items) == ["held_out", "held_out", "train", "train"]
    assert source.passed_over == ["8 of the 12 shards, in this dry run only"]
