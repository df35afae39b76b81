"""Streaming RandAR's code grids from MinIO, with 20 ms added to each request, through a cache of a tenth of the set.

The 262,144 random grids take 264 MiB, and their source is sorted into 1,000 classes. A new process reads one epoch in
batches of 1,024 and trains nothing, so no wait hides behind a step. Rates count from its first batch. MinIO and the
proxy that delays and counts the requests share the machine's cores with it. Figures are medians of five turns.

genk8s has its default settings. LitData 0.2.78 gets the same records, already shuffled, and the same cache limit.
It reads them with its `TokensLoader`, in chunks of 4 MiB, 6 ahead, and without workers. A search on other random grids
found nothing faster among chunks of 1 to 8 MiB and up to 2 workers. With so small a cache it sometimes fails, and that
turn is then repeated.
"""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import shutil
import statistics
import time

import numpy as np

from benchmarks import _litdata_peer
from benchmarks._turns import ratio, take_turns
from benchmarks.loader import BATCH, CELLS, CLASSES, CPU, VIEWS, VOCABULARY, RandomCodes, ours
from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import Item, PreparedData
from genk8s_trainers.data.prepare import Preparation
from genk8s_trainers.store import open_store
from tests.support.minio import start_minio
from tests.support.proxy import start_proxy

COUNT, DELAY_SECONDS, TURNS = 2**18, 0.02, 5
PEER_CHUNK_BYTES, PEER_WORKERS, PEER_AHEAD = 4 * 2**20, 0, 6
FORK = multiprocessing.get_context("fork")


class SortedCodes(RandomCodes):
    def __init__(self, count, seed):
        super().__init__(count)
        self._codes = np.random.default_rng(seed).integers(VOCABULARY, size=(count, VIEWS, CELLS), dtype="u2")

    def items(self, source):
        return [Item(str(number), label=number * CLASSES // self.count) for number in range(self.count)]

    def load(self, item):
        return [{"codes": self._codes[int(item.name)], "label": np.array(item.label)}]


@dataclasses.dataclass
class Epoch:
    wait: float
    seconds: float
    classes: float
    requests: int = 0
    fetched: int = 0


@contextlib.contextmanager
def delayed(endpoint):
    """Put a proxy, in a process of its own, before the store. Yields its counts of requests and of bytes."""
    counts, (receiver, sender) = FORK.Array("q", 2), FORK.Pipe()

    def delay(exchange):
        time.sleep(DELAY_SECONDS)
        content = exchange.forward()[2]
        with counts.get_lock():
            counts[0] += 1
            counts[1] += len(content)

    def serve():
        with start_proxy(endpoint) as proxy:
            proxy.rule = delay
            sender.send(proxy.endpoint)
            sender.recv()

    (process := FORK.Process(target=serve, daemon=True)).start()
    os.environ["AWS_ENDPOINT_URL"] = receiver.recv()
    try:
        yield counts
    finally:
        receiver.send(None)
        process.join()


def distinct_classes(batches):
    return statistics.mean(len(np.unique(labels)) for labels in batches)


def read_epoch(batches, cache, counts, keep=False, tries=1):
    """`batches(cache)` is read in a new process."""
    receiver, sender = FORK.Pipe()

    def read():
        os.environ["GENK8S_CACHE"] = str(cache)
        begun, times, labels = time.perf_counter(), [], []
        for batch in batches(cache):
            times.append(time.perf_counter())
            labels.append(batch["labels"].numpy().copy())
        assert sum(map(len, labels)) == COUNT
        sender.send(Epoch(times[0] - begun, times[-1] - times[0], distinct_classes(labels)))

    counts[:] = [0, 0]
    (process := FORK.Process(target=read)).start()
    process.join()
    if not keep:
        shutil.rmtree(cache)
    if process.exitcode:
        assert tries > 1
        return read_epoch(batches, cache, counts, keep, tries - 1)
    return dataclasses.replace(receiver.recv(), requests=counts[0], fetched=counts[1])


def upload(folder, url):
    local, remote = open_store(str(folder)), open_store(url)
    for key in local.sizes():
        remote.write(key, local.read(key))
    return url


def measure(folder):
    # These codes have no tokenizer, of which the family would warn each time.
    logging.disable(logging.WARNING)
    Preparation(SortedCodes(COUNT, seed=0), "-", DataConfig(held_out=0)).run(str(folder / "ours"), CPU)
    records = PreparedData(str(folder / "ours")).train
    _litdata_peer.write(records.scan(), folder / "peer", PEER_CHUNK_BYTES)
    with start_minio(folder) as minio:
        os.environ.update(minio.environment)
        own, other = (upload(folder / name, f"{minio.new_bucket()}/{name}") for name in ("ours", "peer"))

        def with_cache(size):
            return lambda _: ours(
                own, COUNT // BATCH, f"data.cache_gib={size / 2**30}", f"train.steps={COUNT // BATCH}"
            )

        def peer(cache):
            settings = BATCH, (VIEWS, CELLS), PEER_WORKERS, PEER_AHEAD
            return _litdata_peer.batches(other, cache, records.size // 10, *settings)

        # This imports the family, so that no turn has to.
        next(ours(folder / "ours", 1))
        with delayed(minio.endpoint) as counts:
            contenders = {
                "cached": lambda: read_epoch(with_cache(2 * records.size), folder / "full", counts, keep=True),
                "streamed": lambda: read_epoch(with_cache(records.size // 10), folder / "tenth", counts),
                "peer": lambda: read_epoch(peer, folder / "peers", counts, tries=3),
            }
            contenders["cached"]()
            turns = take_turns(contenders, TURNS)
    yield from rows(turns, records.size)


def rows(turns, size):
    def median(name, field):
        return statistics.median(getattr(epoch, field) for epoch in turns[name])

    def rate(name):
        return f"{(COUNT - BATCH) / median(name, 'seconds'):,.0f}"

    def both(describe):
        return f"{describe('streamed')}; LitData {describe('peer')}"

    seconds = {name: [epoch.seconds for epoch in epochs] for name, epochs in turns.items()}
    shares = sorted(cached / streamed for cached, streamed in zip(seconds["cached"], seconds["streamed"], strict=True))
    labels = np.random.default_rng(0).permutation(np.arange(COUNT) * CLASSES // COUNT)
    shuffled = distinct_classes(labels.reshape(-1, BATCH))
    yield "Samples a second, fully cached", rate("cached")
    yield "Samples a second, streamed", both(rate)
    yield (
        "Share of the fully cached rate (goal: 80%)",
        f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})",
    )
    yield "Time ratio to LitData (goal: at most 1)", ratio(seconds["streamed"], seconds["peer"])
    yield (
        "Requests for 100 samples (goal: at most 1)",
        both(lambda name: f"{100 * median(name, 'requests') / COUNT:.2f}"),
    )
    yield (
        "Bytes fetched for each of the set (goal: at most 1.2)",
        both(lambda name: f"{median(name, 'fetched') / size:.2f}"),
    )
    yield (
        "Classes in a batch, vs. a full shuffle (goal: 95%)",
        both(lambda name: f"{median(name, 'classes') / shuffled:.1%}"),
    )
    yield "Wait for the first batch", both(lambda name: f"{median(name, 'wait'):.1f} s")
