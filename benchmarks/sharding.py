"""A model of 201 million parameters over 4 processes: the memory of each, and a step vs. a bare FSDP2 loop.

The model has 24 residual MLP blocks, and each process takes 16 rows a step. So a step is mostly communication and
the update, which is where the two differ. Both shard each block, and use fused AdamW over gloo on CPUs. genk8s also
clips, and has its launcher and guards on. They share the machine as in `step`, and after one step to warm up, each of 3
turns is one step. Sharded, genk8s returns freed blocks of over 2 MiB to the system, and the peer keeps those of up to
32 MiB. On CPUs that halves the memory, and the page faults are most of the difference in time.

The **memory** is a worker's peak resident size from its start through two steps, less that of a worker whose model has
next to no parameters. These runs also keep an average of the weights. The unsharded one has a single process, which
needs no buckets. Neither saves, so the buffers for a save are not counted: on a GPU they are not on the device.
"""

import contextlib
import itertools
import re
import sys
from pathlib import Path

from benchmarks._large_model import PROCS, ROWS
from benchmarks._time_sharing import Program, pause_at, take_turns_until
from benchmarks._turns import comparison
from genk8s_trainers.runs import Run
from tests.support.programs import ROOT, program, wait_for

TURNS, STEPS = 3, 1000
_SETTINGS = [f"train.steps={STEPS}", f"train.micro_batch={ROWS}", "optim.lr=1e-5", "log.every_steps=1"]
# No save may come, and these clocks go on while a run is paused.
_SETTINGS += ["checkpoint.every_seconds=0", "recovery.hang_seconds=3600", "metrics.port=null", "train.device=cpu"]


@contextlib.contextmanager
def _running(folder, name, command):
    contender = Program(command, folder / f"{name}.log")
    try:
        yield contender
    finally:
        contender.kill()


def _ours(out, procs, *overrides):
    family, batch = f"{ROOT}/benchmarks/_large_model.py:Large", f"train.global_batch={procs * ROWS}"
    return [program("genk8s"), "run", family, "--procs", str(procs), "--out", out, batch, *_SETTINGS, *overrides]


def _peak_bytes(folder, name, procs, *overrides):
    with _running(folder, name, _ours(folder / name, procs, "ema.decay=0.999", *overrides)) as run:
        wait_for(lambda: run.has_printed(f"step 2/{STEPS} "), "two steps", 600)
        statuses = (Path(f"/proc/{worker.pid}/status").read_text() for worker in run.workers())
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024


def _step_seconds(folder):
    ours, bare = _ours(folder / "timed", PROCS, "train.shard=true"), [sys.executable, "-m", "benchmarks._large_model"]
    with _running(folder, "timed", ours) as run, _running(folder, "bare", [*bare, str(STEPS)]) as peer:
        pause_at([run, peer], "Rank 0 of ")
        for step in range(1, TURNS + 2):
            take_turns_until([run, peer], f"step {step}/{STEPS} ")
        peer.kill()
        while len(history := Run(str(folder / "timed")).history()) <= TURNS:
            run.take_turn()
        ends = {run: [row["time"] for row in history], peer: map(float, re.findall(r" at ([\d.]+)", peer.output))}
        return [[each.own_seconds(*pair) for pair in itertools.pairwise(ends[each])][:TURNS] for each in (run, peer)]


def measure(folder):
    empty = _peak_bytes(folder, "empty", 1, "width=2")
    whole = _peak_bytes(folder, "whole", 1) - empty
    sharded = _peak_bytes(folder, "sharded", PROCS, "train.shard=true") - empty
    yield (
        "Memory of a process, vs. unsharded",
        f"{sharded / 2**30:.2f} GiB",
        f"{whole / 2**30:.2f} GiB",
        f"{sharded / whole:.2f}x the memory",
    )
    yield comparison("A step, vs. a bare FSDP2 loop", *_step_seconds(folder))
