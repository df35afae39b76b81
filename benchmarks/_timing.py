"""Timing work on this machine's GPU or, without one, on one thread."""

import functools
import os
import statistics
import time

import torch

from benchmarks._turns import take_turns
from genk8s_trainers.distributed.world import pick_device


def seconds(work, device=None):
    """On a CPU it is processor time, which other work on the machine disturbs least."""
    device = device or pick_device("auto")
    if device.type == "cpu":
        torch.set_num_threads(1)
        begun = time.process_time()
        work()
        return time.process_time() - begun
    torch.cuda.synchronize(device)
    begun = time.perf_counter()
    work()
    torch.cuda.synchronize(device)
    return time.perf_counter() - begun


def timed_turns(works, rounds, device=None):
    """The seconds of each of `works` in each round. They take turns in shuffled order, after a round to warm up."""
    timers = {number: functools.partial(seconds, work, device) for number, work in enumerate(works)}
    return [times[1:] for times in take_turns(timers, 1 + rounds).values()]


def medians(works, rounds, device=None):
    return [statistics.median(times) for times in timed_turns(works, rounds, device)]


def compile_for_one_thread():
    """A model that was compiled for more would be compiled again when it is timed."""
    os.environ["OMP_NUM_THREADS"] = "1"


def fastest_precision(device):
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported() else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
