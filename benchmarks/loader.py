"""The wait for the first step, and samples a second, with as many code grids as ImageNet gives RandAR.

The 1,281,168 grids are random, and take 1.26 GiB. The wait is from the command to its first step, with an empty cache.
Batches hold 1,024. The peer is the original's layout, on 10,240 files that were just written.
"""

import dataclasses
import logging
import os
import subprocess
import time

import numpy as np
import torch

from genk8s_trainers.config import DataConfig
from genk8s_trainers.data import Item, Preparer
from genk8s_trainers.data.prepare import Preparation
from genk8s_trainers.engine.loader import Loader
from genk8s_trainers.engine.prefetch import with_order
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.families.randar.metadata import Coding
from genk8s_trainers.family import find_family
from genk8s_trainers.runs.manifest import DataOrigin
from genk8s_trainers.store import open_store
from genk8s_trainers.utils.cache_dir import cache_folder
from tests.support.minio import start_minio
from tests.support.programs import program, wait_for

SMALL, IMAGENET = 1_280, 1_281_168
VIEWS, CELLS, VOCABULARY, CLASSES = 2, 256, 16_384, 1_000
BATCH, IN_AN_ITEM = 1_024, 16
CPU = torch.device("cpu")


@dataclasses.dataclass
class RandomCodes(Preparer):
    count: int
    kind = "codes"

    def items(self, source):
        return [Item(str(number)) for number in range(self.count // IN_AN_ITEM)]

    def info(self):
        return {"coding": dataclasses.asdict(Coding(VOCABULARY, CELLS, [str(label) for label in range(CLASSES)]))}

    def load(self, item):
        codes = np.random.default_rng(int(item.name)).integers(VOCABULARY, size=(IN_AN_ITEM, VIEWS, CELLS), dtype="u2")
        return [{"codes": own, "label": np.array(int(item.name) % CLASSES)} for own in codes]


def first_step_seconds(data, folder):
    """From typing the command to its line for step 1, with an empty cache."""
    settings = [f"data.path={data}", "train.steps=1", "metrics.port=null"]
    command = [program("genk8s"), "run", "randar", "--preset", "tiny", "--out", folder / "run", *settings]
    begun, environment = time.perf_counter(), os.environ | {"GENK8S_CACHE": str(folder / "cache")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        (seconds,) = [time.perf_counter() - begun for line in process.stdout if "step 1/1" in line]
    assert process.returncode == 0
    return seconds


def rates(batches):
    """Samples for each second, and for each second of this process's CPU time."""
    begun, used = time.perf_counter(), time.process_time()
    count = sum(len(batch["codes"]) for batch in batches)
    return count / (time.perf_counter() - begun), count / (time.process_time() - used)


def ours(data, steps, *overrides):
    family = find_family("randar")
    sizes = [f"train.global_batch={BATCH}", f"train.micro_batch={BATCH}"]
    config = family.resolve("tiny", None, [f"data.path={data}", *sizes, *overrides])
    dataset = family.load_task()(config, family.load_task().derive(config)).load_data()
    origin = with_order(DataOrigin(BATCH, len(dataset)), dataset, step=0)
    loaded = Loader(dataset, config, CPU, origin).load(range(steps), micro_batches_of(config.train, 0, 1))
    return (batch for (batch,) in loaded)


def a_file_each(folder):
    """The original's layout, with as many files as ten batches read."""
    folder.mkdir()
    for number in range(10 * BATCH):
        np.save(folder / f"{number}.npy", np.zeros((VIEWS, CELLS), np.int64))
    batches = np.random.default_rng(0).permutation(10 * BATCH).reshape(10, BATCH)
    return ({"codes": np.stack([np.load(folder / f"{number}.npy")[0] for number in batch])} for batch in batches)


def measure(folder):
    # These codes have no tokenizer, of which the family would warn each time.
    logging.disable(logging.WARNING)
    for count in (SMALL, IMAGENET):
        Preparation(RandomCodes(count), "-", DataConfig(held_out=0)).run(str(folder / str(count)), CPU)
    local = open_store(str(folder / str(IMAGENET)))
    with start_minio(folder) as minio:
        os.environ.update(minio.environment)
        remote = open_store(minio.new_bucket())
        for key in local.sizes():
            remote.write(key, local.read(key))

        first_step_seconds(folder / str(SMALL), folder / "warming")
        usual = first_step_seconds(folder / str(SMALL), folder / "usual")
        yield f"First step, {SMALL:,} grids in a folder", f"{usual:.1f} s"
        for name, store in (("a folder", local), ("MinIO", remote)):
            seconds = first_step_seconds(store.url, folder / name)
            yield f"First step, {IMAGENET:,} in {name}", f"{seconds:.1f} s ({seconds - usual:+.1f} s)"

        peer = rates(a_file_each(folder / "files"))

        def row(batches):
            rate, for_cpu = rates(batches)
            return f"{rate:,.0f} a second, {for_cpu:,.0f} a CPU-second ({for_cpu / peer[1]:.2f}x)"

        yield "One process, a .npy file for each sample", "{:,.0f} a second, {:,.0f} a CPU-second".format(*peer)
        yield "One process, from a folder", row(ours(local.url, 200))
        yield "One process, from MinIO without the cache", row(ours(remote.url, 2, "data.cache_gib=0"))
        begun, shards = time.perf_counter(), local.sizes("shards/")
        next(ours(remote.url, 1))
        wait_for(lambda: len(list(cache_folder("shards").glob("*.bin"))) == len(shards), "the cache", 600)
        yield f"Filling the cache with {sum(shards.values()) / 2**30:.2f} GiB", f"{time.perf_counter() - begun:.0f} s"
        yield "One process, from MinIO through the full cache", row(ours(remote.url, 200))
