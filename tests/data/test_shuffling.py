"""Preparing shuffles a large set and keeps large images compressed, and loses nothing by either."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from genk8s_trainers.data import prepare as preparing
from genk8s_trainers.data import shuffling, writer
from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.store import open_store
from tests.data.preparing import encoded, prepare, write_files
from tests.support.numbered import CLASSES, Numbers


def make_small(patch, shard_bytes=5000, fan_in=128):
    patch.setattr(shuffling, "MIN_ITEMS", 1)
    patch.setattr(shuffling, "FAN_IN", fan_in)
    patch.setattr(preparing, "MIN_PART_ITEMS", 50)
    patch.setattr(writer, "SHARD_BYTES", shard_bytes)


@settings(max_examples=15, deadline=None)
@given(st.integers(1, 120), st.integers(1, 3), st.integers(1000, 20_000), st.integers(1, 8))
def test_each_record_is_kept_once_and_an_items_records_stay_together(count, in_an_item, shard_bytes, fan_in):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        make_small(patch, shard_bytes, fan_in)
        records = prepare("-", folder, Numbers(count, in_an_item)).train
        numbers = np.array([record["number"] for record in records.scan()]).reshape(count, in_an_item)
        assert not [key for key in open_store(folder).sizes() if "staged" in key]
    assert sorted(numbers.tolist()) == np.arange(numbers.size).reshape(count, in_an_item).tolist()
    assert records.shuffled_items == count


def test_any_block_of_a_sorted_source_has_as_many_classes_as_a_random_one(tmp_path):
    labels = np.array([record["label"] for record in prepare("-", tmp_path, Numbers()).train.scan()])
    distinct = [len(set(block)) for block in labels.reshape(-1, 128).tolist()]
    expected = CLASSES * (1 - (1 - 1 / CLASSES) ** 128)
    assert np.mean(distinct) > 0.98 * expected and min(distinct) > 0.8 * expected


def test_an_interrupted_shuffle_goes_on_with_any_processes(location, tmp_path, monkeypatch):
    make_small(monkeypatch, 10_000)
    alone, write, calls = prepare("-", tmp_path / "alone", Numbers(200)), shuffling.Shuffle.write, itertools.count()

    def write_or_stop(shuffle, part):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return write(shuffle, part)

    monkeypatch.setattr(shuffling.Shuffle, "write", write_or_stop)
    with pytest.raises(KeyboardInterrupt):
        prepare("-", location, Numbers(200))
    monkeypatch.setattr(Numbers, "load", None)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: prepare("-", location, Numbers(200)), range(2)))
    assert {data.fingerprint for data in results} == {alone.fingerprint}
    assert next(calls) == len(open_store(location).sizes("shards/")) + 1


def test_shuffling_can_be_turned_off(tmp_path, monkeypatch):
    make_small(monkeypatch)
    records = prepare("-", tmp_path, Numbers(60), shuffle=False).train
    assert ([int(record["number"]) for record in records.scan()], records.shuffled_items) == (list(range(60)), None)


@pytest.mark.parametrize("short_side", [None, 200])
def test_a_large_image_stays_compressed_and_gives_the_same_pixels(tmp_path, short_side):
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((400, 300))
    turned = Image.Exif()
    turned[0x0112] = 3
    kept = {
        "a.jpg": encoded(photo, "JPEG"),
        "b.webp": encoded(photo, "WEBP"),
        "c.jpg": encoded(photo.convert("L"), "JPEG"),
    }
    others = {"d.jpg": encoded(photo, "JPEG", exif=turned), "e.png": encoded(photo)}
    source = write_files(tmp_path / "source", kept | others)
    raw, small = (
        prepare(source, tmp_path / str(compress), PicturePreparer(short_side), compress=compress).train
        for compress in (False, True)
    )
    for ours, theirs in zip(small.read(range(5)), raw.read(range(5)), strict=True):
        np.testing.assert_array_equal(ours["pixels"], theirs["pixels"], strict=True)
    assert small.size == pytest.approx(raw.size * 2 / 5 + sum(map(len, kept.values())), abs=200)
