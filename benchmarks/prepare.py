"""`genk8s prepare vq` on 2,500 and on 25,000 JPEGs of 96 pixels vs. only decoding them.

Imports are not counted.
"""

import dataclasses
import multiprocessing
import os
import time

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from genk8s_trainers.batch.prepare import Prepare
from genk8s_trainers.family import find_family

FEW, MANY = 2_500, 25_000
SIDE = 96


def write_crops(folder, count):
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        photograph, place = photographs[number % 2], folder / str(number % 10)
        top, left = (rng.integers(side - SIDE) for side in photograph.shape[:2])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph[top : top + SIDE, left : left + SIDE]).save(place / f"{number}.jpg")


def prepare(source, out):
    """Seconds, CPU seconds and peak MiB, of a fork that has nothing left to import."""
    work = Prepare("vq", dataclasses.asdict(find_family("vq").resolve("demo")), str(source), str(out))
    begun, process = time.perf_counter(), multiprocessing.get_context("fork").Process(target=work)
    process.start()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return [time.perf_counter() - begun, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024]


def measure(folder):
    find_family("vq").load_task()
    costs = {}
    for count, rounds in ((FEW, 3), (MANY, 1)):
        write_crops(source := folder / str(count), count)
        costs[count] = np.median([prepare(source, folder / f"{count}-{number}") for number in range(rounds)], axis=0)
        yield f"{count:,} images", "{:.1f} s, {:.1f} CPU-s, {:.0f} MiB".format(*costs[count])
    ratios = costs[MANY] / costs[FEW]
    yield "Ten times the data", "{:.1f}x the time, {:.1f}x the CPU, {:.2f}x the memory".format(*ratios)

    begun = time.process_time()
    for path in (folder / str(MANY)).rglob("*.jpg"):
        Image.open(path).convert("RGB")
    decoding = time.process_time() - begun
    yield "Only decoding them", f"{decoding:.1f} CPU-s (genk8s {costs[MANY][1] / decoding:.1f}x)"
