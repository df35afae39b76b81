"""Shuffled data come from S3 in blocks, through a cache that keeps to its bounds."""

import collections
import contextlib
import os
import shutil
import threading
import types

import pytest
import torch

from genk8s_trainers.config import Config
from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.data import PreparedData
from genk8s_trainers.data import shard_store as stalls
from genk8s_trainers.data.streaming.space import Space
from genk8s_trainers.engine.loader import Loader
from genk8s_trainers.engine.prefetch import with_order
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.runs.manifest import DataOrigin
from genk8s_trainers.store import open_store
from tests.data.preparing import prepare
from tests.support.numbered import Numbers
from tests.support.programs import wait_for

COUNT, BATCH = 12_800, 64
EPOCH = range(COUNT // BATCH)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prepare("-", folder := tmp_path_factory.mktemp("numbers"), Numbers(COUNT))
    return str(folder)


@pytest.fixture
def remote(folder, bucket, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("GENK8S_CACHE", str(tmp_path))
    local, store = open_store(folder), open_store(bucket)
    for key in ["genk8s-data.json", *local.sizes("shards/")]:
        store.write(key, local.read(key))
    return bucket


def numbers(location, steps, cache_share=0.0, rank=0, ranks=1, workers=0):
    config = Config(train=TrainConfig(global_batch=BATCH, micro_batch=BATCH, steps=len(EPOCH)))
    config.data.workers = workers
    records = PreparedData(location, PreparedData(location).train.size * cache_share / 2**30).train
    loader = Loader(records, config, torch.device("cpu"), with_order(DataOrigin(BATCH, len(records)), records, 0))
    for (batch,) in loader.load(steps, micro_batches_of(config.train, rank, ranks)):
        yield batch["number"].tolist()


def cached_bytes(cache):
    sizes = {}
    for path in cache.glob("shards/*.bin*"):
        with contextlib.suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    # A piece may be evicted, and another take its room, while they are listed.
    return sum(size for path, size in sizes.items() if path.exists())


def count_reads(proxy):
    """Returns a list that gets the length of each read of a shard."""
    lengths = []

    def note(exchange):
        if "/shards/" in exchange.path:
            lengths.append(len(exchange.forward()[2]))

    proxy.rule = note
    return lengths


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
def test_an_epoch_through_a_tenth_of_the_room_reads_each_block_once(
    remote, folder, proxy, tmp_path, monkeypatch, ranks, workers
):
    # On a busy machine the fetcher starts late, and a reader that tires of waiting reads its records one by one.
    monkeypatch.setattr("genk8s_trainers.data.streaming.cache.WAIT_SECONDS", 120)
    size, reads, seen = PreparedData(folder).train.size, count_reads(proxy), []
    for shares in zip(*(numbers(remote, EPOCH, 0.1, rank, ranks, workers) for rank in range(ranks)), strict=True):
        seen.append([number for share in shares for number in share])
        assert cached_bytes(tmp_path) <= size / 10
    assert seen == list(numbers(folder, EPOCH))
    assert len(reads) <= COUNT / 100
    assert 0.9 * size < sum(reads) <= 1.1 * size


def test_two_data_sets_share_one_limit(remote, folder, proxy, tmp_path):
    prepare("-", other := f"{remote}/other", Numbers(COUNT - 1))
    PreparedData(other, 1).train.read([0])
    wait_for(lambda: list(tmp_path.glob("shards/*.bin")), "a whole shard")
    reads, steps = count_reads(proxy), range(40)
    for ours, _, expected in zip(
        numbers(remote, steps, 0.2), numbers(other, steps, 0.2), numbers(folder, steps), strict=True
    ):
        assert ours == expected
        assert cached_bytes(tmp_path) <= PreparedData(folder).train.size / 5
    assert len(reads) < 2 * (len(steps) * BATCH / 100 + 10)


@pytest.mark.parametrize("cache_share", [0, 0.015])
def test_the_order_is_the_same_with_too_little_room(remote, folder, cache_share, capfd):
    assert list(numbers(remote, range(4, 6), cache_share)) == list(numbers(folder, range(4, 6)))
    assert ("Raise data.cache_gib" in capfd.readouterr().err) == bool(cache_share)


def test_a_set_that_fits_is_read_from_the_cache_alone_after_an_epoch(remote, folder):
    collections.deque(numbers(remote, EPOCH, 2), 0)
    store = open_store(remote)
    store.delete(store.sizes("shards/"))
    assert list(numbers(remote, range(200, 230), 2)) == list(numbers(folder, range(200, 230)))


def test_reading_goes_on_when_the_cache_is_damaged_or_removed(remote, folder, tmp_path):
    seen = []
    for step, batch in enumerate(numbers(remote, range(14), 0.1)):
        seen.append(batch)
        if step == 3:
            for path in tmp_path.glob("shards/*.bin"):
                os.truncate(path, 5000)
        if step == 8:
            shutil.rmtree(tmp_path / "shards", ignore_errors=True)
    assert seen == list(numbers(folder, range(14)))


def test_a_missing_shard_is_named(remote):
    store = open_store(remote)
    store.delete([key := next(iter(store.sizes("shards/")))])
    with pytest.raises(UserError, match=f"{key} is missing or damaged"):
        list(numbers(remote, EPOCH, 0.1))


def test_a_stalled_read_is_tried_again_without_waiting_for_it(remote, proxy, monkeypatch):
    monkeypatch.setattr(stalls, "STALL_SECONDS", (0.2, 10))
    records, stalled, has_ended = PreparedData(remote).train, [], threading.Event()

    def stall_once(exchange):
        if not stalled:
            stalled.append(exchange.path)
            stalled.append(has_ended.wait(30))

    proxy.rule = stall_once
    assert len(records.read([7])) == len(stalled) == 1
    has_ended.set()


@pytest.mark.parametrize(("free", "room"), [(900, 500), (300, 200), (200, 100), (150, 50), (20, 0)])
def test_the_cache_leaves_a_fifth_of_the_disk_free_and_other_files_alone(tmp_path, monkeypatch, free, room):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(used=1000 - free, free=free))
    for name in ("0" * 32 + "-0-9.bin", "mine.bin"):
        (tmp_path / name).write_bytes(bytes(100))
    space = Space(tmp_path)
    space.scan()
    assert space.room(500, unwritten=0) == room
    assert list(space.victims([])) == ["0" * 32 + "-0-9.bin"]
