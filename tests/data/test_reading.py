"""Any record comes back as it went in, from a folder, from S3 and from the cache; or an error names the damage."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from genk8s_trainers.config import Config, DataConfig
from genk8s_trainers.data import Item, PreparedData, Preparer, open_data, writer
from genk8s_trainers.data.format import FORMAT
from genk8s_trainers.data.images import PicturePreparer
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import fetch
from genk8s_trainers.store import open_store
from tests.data.preparing import prepare
from tests.support.painter import PAINTER, write_images
from tests.support.programs import wait_for
from tests.support.training import train, weights_of

ORDER = np.random.default_rng(0).permutation(100)


class Given(Preparer):
    kind = "given"

    def __init__(self, values):
        self.values = values

    def items(self, source):
        return [Item(str(number)) for number in range(len(self.values))]

    def load(self, item):
        return [{"value": self.values[int(item.name)], "number": np.array(int(item.name))}]


@pytest.fixture
def numbers(location, monkeypatch, tmp_path):
    """100 records in 10 shards of about 10 kB."""
    monkeypatch.setattr(writer, "SHARD_BYTES", 10_000)
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path / "cache"))
    prepare("-", location, Given([np.full(1000, number, np.uint8) for number in range(100)]))
    return location


def is_right(data):
    return (data.train.batch(ORDER)["value"].numpy() == ORDER[:, None]).all()


@settings(max_examples=25)
@given(st.sampled_from(["?", "u1", ">i2", "i8", "f2", ">f8"]), st.integers(0, 3), st.data())
def test_arrays_of_any_type_and_shape_come_back(dtype, axes, data):
    shapes = arrays.array_shapes(min_dims=axes, max_dims=axes, min_side=0, max_side=3)
    values = [value.T for value in data.draw(st.lists(arrays.arrays(dtype, shapes), min_size=1, max_size=5))]
    with tempfile.TemporaryDirectory() as folder:
        records = prepare("-", folder, Given(values)).train.read(range(len(values)))
    for record, value in zip(records, values, strict=True):
        assert record["value"].shape == value.shape
        np.testing.assert_array_equal(record["value"], value)


@pytest.mark.parametrize("values", [[np.zeros(1), np.zeros((1, 1))], [np.array("text")]])
def test_records_that_cannot_be_stored_are_refused(values, tmp_path):
    with pytest.raises(UserError, match="value"):
        prepare("-", tmp_path, Given(values))


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_a_damaged_shard_is_named(numbers, damage):
    assert is_right(PreparedData(numbers))
    store = open_store(numbers)
    key = list(store.sizes("shards/"))[3]
    content = store.read(key)
    if damage == "remove":
        store.delete([key])
    else:
        store.write(key, content[:-9] if damage == "cut" else content[:500] + b"\xff" + content[501:])
    with pytest.raises(UserError, match=f"{key} is missing or damaged"):
        is_right(PreparedData(numbers))


@pytest.mark.parametrize("location", ["folder"], indirect=True)
def test_another_kind_or_a_newer_format_is_refused(numbers):
    with pytest.raises(UserError, match="holds prepared given, but this family trains on pictures"):
        open_data(Config(data=DataConfig(path=numbers)), PicturePreparer())
    manifest = Path(numbers, "genk8s-data.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        PreparedData(numbers)


@pytest.mark.parametrize("location", ["s3"], indirect=True)
def test_the_cache_keeps_to_its_limit_and_spares_the_store(numbers, tmp_path):
    def cached():
        return sorted((tmp_path / "cache/shards").glob("*.bin"))

    data = PreparedData(numbers, cache_gib=35_000 / 2**30)
    assert is_right(data)
    wait_for(lambda: len(cached()) == 3, "the cache to fill")
    os.truncate(spoilt := cached()[0], 5)
    assert is_right(PreparedData(numbers))
    assert not spoilt.exists()

    store = open_store(numbers)
    assert is_right(PreparedData(numbers, cache_gib=1))
    wait_for(lambda: is_right(PreparedData(numbers, cache_gib=1)) and len(cached()) == 10, "the cache to fill", pause=1)
    store.delete(store.sizes("shards/"))
    assert is_right(PreparedData(numbers, cache_gib=1))


def test_loader_processes_read_s3_as_a_rank_reads_a_folder(bucket, tmp_path):
    source = write_images(tmp_path / "source", 30)
    for name, out, workers in (("local", tmp_path / "data", 0), ("remote", f"{bucket}/data", 2)):
        prepare(source, out)
        overrides = (f"data.path={out}", f"data.workers={workers}", "data.cache_gib=0", "train.steps=3")
        train(tmp_path / name, *overrides, family=PAINTER)
    assert weights_of(tmp_path / "local") == weights_of(tmp_path / "remote")


def test_an_input_is_fetched_once_and_again_when_it_changes(bucket):
    store = open_store(bucket)
    store.write("weights/model/a.bin", b"one")
    store.write("weights/model-2/b.bin", b"other")
    folder = fetch(f"{bucket}/weights/model/")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {"a.bin": b"one"}
    (folder / "seen").touch()
    assert (fetch(f"{bucket}/weights/model") / "seen").exists()
    store.write("weights/model/a.bin", b"two")
    assert (fetch(f"{bucket}/weights/model") / "a.bin").read_bytes() == b"two"
    with pytest.raises(UserError, match="nothing at"):
        fetch(f"{bucket}/weights/mod")
