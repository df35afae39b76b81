"""`genk8s prepare vq` on 4,000 and on 40,000 JPEGs of 96 pixels, beside only decoding them."""

import os
import subprocess
import time

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from tests.support.programs import program

START_UP, FEW, MANY = 20, 4_000, 40_000
SIDE = 96


def write_crops(folder, count):
    rng, photographs = np.random.default_rng(0), load_sample_images().images
    for number in range(count):
        photograph, place = photographs[number % 2], folder / str(number % 10)
        top, left = (rng.integers(side - SIDE) for side in photograph.shape[:2])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph[top : top + SIDE, left : left + SIDE]).save(place / f"{number}.jpg")


def prepare(source, out):
    """Seconds, CPU seconds and peak MiB."""
    begun = time.perf_counter()
    process = subprocess.Popen([program("genk8s"), "prepare", "vq", source, "--out", out], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return np.array([time.perf_counter() - begun, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024])


def measure(folder):
    costs = {}
    for count in (START_UP, FEW, MANY):
        write_crops(folder / str(count), count)
        costs[count] = prepare(folder / str(count), folder / f"{count}-data")
        yield f"{count:,} pictures", "{:.1f} s, {:.1f} CPU-s, {:.0f} MiB".format(*costs[count])
    seconds, cpu, _ = (costs[MANY] - costs[START_UP]) / (costs[FEW] - costs[START_UP])
    memory = costs[MANY][2] / costs[FEW][2]
    yield "Ten times the data, less start-up", f"{seconds:.1f}x the time, {cpu:.1f}x the CPU, {memory:.2f}x the memory"

    begun = time.process_time()
    for path in (folder / str(MANY)).rglob("*.jpg"):
        Image.open(path).convert("RGB")
    decoding = time.process_time() - begun
    yield "Only decoding them", f"{decoding:.1f} CPU-s (genk8s {(costs[MANY] - costs[START_UP])[1] / decoding:.1f}x)"
