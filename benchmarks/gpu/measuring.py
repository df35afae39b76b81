"""Timing the real loop's step, for one family and one choice of `train.compile` and `train.channels_last`."""

import dataclasses
import functools
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import suppress

import torch

from genk8s_trainers.monitoring.gpu import read_gpu
from tests.support.stepping import stepping

_WARM_UP_STEPS = 2
_FEWEST_STEPS, _MOST_STEPS = 2, 200
OUT_OF_TIME = "left out: no time"


@dataclasses.dataclass
class Row:
    family: str
    preset: str
    compile: bool
    channels_last: bool
    batch: int | None = None
    step_seconds: float | None = None
    flops_per_step: float | None = None
    mfu: float | None = None
    peak_bytes: int | None = None
    has_convolutions: bool = True
    note: str = ""


def measure(row, settings, seconds):
    """The row with its figures, from steps on one batch that take about `seconds` in all."""
    own = f"train.compile={row.compile}", f"train.channels_last={row.channels_last}"
    with tempfile.TemporaryDirectory() as out, stepping(out, row.family, row.preset, *settings, *own) as (loop, step):
        model, train = loop.training.model, loop.training.config.train
        device = next(model.parameters()).device
        is_gpu = device.type == "cuda"

        def time_of(count):
            # The host runs ahead of a GPU, as it does in training, so it waits only after the last step.
            begun = time.perf_counter()
            for _ in range(count):
                step()
            if is_gpu:
                torch.cuda.synchronize(device)
            return (time.perf_counter() - begun) / count

        estimate = min(time_of(1) for _ in range(_WARM_UP_STEPS))
        if is_gpu:
            # The search for the fastest kernels takes memory that training does not need.
            torch.cuda.reset_peak_memory_stats(device)
        step_seconds = time_of(max(_FEWEST_STEPS, min(_MOST_STEPS, round(seconds / estimate))))
        flops = loop.recorder.flops_per_step
        return dataclasses.replace(
            row,
            batch=train.global_batch,
            step_seconds=step_seconds,
            flops_per_step=flops,
            mfu=read_gpu(device, train, flops / step_seconds).get("mfu_ratio"),
            peak_bytes=torch.cuda.max_memory_allocated(device) if is_gpu else None,
            has_convolutions=any(isinstance(m, torch.nn.Conv2d | torch.nn.ConvTranspose2d) for m in model.modules()),
        )


def measure_apart(row, settings, seconds, deadline):
    """`measure` in a process of its own, which frees the GPU's memory when it ends, and ends by `deadline`."""
    receiver, sender = _processes().Pipe(duplex=False)
    process = _processes().Process(target=_report, args=(sender, row, settings, seconds))
    process.start()
    sender.close()
    try:
        if receiver.poll(max(0, deadline - time.monotonic())):
            return receiver.recv()
        return dataclasses.replace(row, note=OUT_OF_TIME)
    except EOFError:
        return dataclasses.replace(row, note="failed: its process died")
    finally:
        # The group holds the compiler's processes too.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


@functools.cache
def _processes():
    """They are forked from one that has imported torch and has not started CUDA, which saves seconds for each."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])
    return context


def _report(sender, row, settings, seconds):
    os.setsid()
    try:
        sender.send(measure(row, settings, seconds))
    except torch.OutOfMemoryError:
        sender.send(dataclasses.replace(row, note="left out: too little GPU memory"))
    except Exception as error:
        traceback.print_exc()
        reason = str(error).strip().partition("\n")[0][:100].replace("|", "/")
        sender.send(dataclasses.replace(row, note=f"failed: {type(error).__name__}: {reason}"))
