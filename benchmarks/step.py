"""A whole step of `genk8s run` vs. a bare loop, Accelerate and Lightning, and the cost of exact mode.

All train RandAR's demo on 32 digits a step, from the same weights, with the same fused AdamW, threads and allocator
settings. The peers use DDP. The bare loop only computes and updates. Accelerate, Lightning and genk8s also clip, log
every 10 steps and save every 20. genk8s also loads its batches, and has its launcher, guards and metrics on. Exact mode
has micro-batches of 16 here, and all threads in each process, so that one and two processes give the same weights. With
two, it is also run with `train.threads` set to each one's share of the cores. The peers' idle threads spin, which is
faster on an idle machine; `busy` has both sides of that trade.

A shared machine's speed changes from second to second, by more than these programs differ. So all are started together,
each in its own processes, and run one at a time for 0.5 s in shuffled order while the others are paused. Each is
charged only for the time that it ran. After 10 steps to warm up, each of 5 turns is the mean of 20 steps.
"""

import contextlib
import dataclasses
import itertools
import re
import sys

import numpy as np
import torch

from benchmarks._peers import CONFIG, LOG_EVERY, PEERS, SAVE_EVERY
from benchmarks._time_sharing import Program, pause_at, take_turns_until
from benchmarks._turns import comparison
from genk8s_trainers.runs import Run
from genk8s_trainers.utils.process import usable_threads
from tests.support.programs import program
from tests.support.stepping import stepping

WARM_UP, TURNS = LOG_EVERY, 5
STEPS = WARM_UP + TURNS * SAVE_EVERY
# The turns lie between these steps, so each holds one save.
MARKS = range(WARM_UP, STEPS + 1, SAVE_EVERY)
MODES = {"normal": [], "exact": ["train.exact=true", f"train.micro_batch={CONFIG.train.global_batch // 2}"]}
MODES["shared"] = [*MODES["exact"], f"train.threads={usable_threads(2)}"]
SETTINGS = [f"train.steps={STEPS}", f"log.every_steps={LOG_EVERY}", f"checkpoint.every_steps={SAVE_EVERY}"]
SETTINGS += ["schedule.name=constant", "preview.every_steps=0", "metrics.port=0"]
SETTINGS += ["optim.spike_norm=100", "optim.spike_after=0"]
# These two clocks go on while a run is paused.
SETTINGS += ["checkpoint.every_seconds=0", "recovery.hang_seconds=3600"]


def write_workload(folder):
    """Store the demo's first weights and batches of its data for the peers."""
    rng = np.random.default_rng(0)
    with stepping(folder / "workload", "randar", "demo") as (loop, _):
        model, data = loop.training.model, loop.training.dataset
        batches = [data.batch(rng.choice(len(data), CONFIG.train.global_batch), rng) for _ in range(STEPS)]
    workload = {"sizes": dataclasses.asdict(model.config), "weights": model.cpu().state_dict()}
    torch.save(workload | {"batches": [(batch["codes"], batch["labels"]) for batch in batches]}, folder / "workload.pt")
    return folder / "workload.pt"


def command_of(name, procs, out, workload):
    if name in PEERS:
        return [sys.executable, "-m", "benchmarks._peers", name, str(procs), workload, out]
    return [program("genk8s"), "run", "randar", "--procs", str(procs), "--out", out, *SETTINGS, *MODES[name]]


def step_seconds(commands, folder):
    """Each contender's seconds a step, in each turn. A run of genk8s is in the subfolder of its name."""
    folder.mkdir()
    programs = {}
    with contextlib.ExitStack() as stack:
        for name, command in commands.items():
            programs[name] = Program(command, folder / f"{name}.log")
            stack.callback(programs[name].kill)
        pause_at(programs.values(), "Rank 0 of ")
        for step in MARKS:
            take_turns_until(programs.values(), f"step {step}/{STEPS} ")
        for contender in programs.values():
            contender.finish()

    seconds = {}
    for name, contender in programs.items():
        if (run := Run(str(folder / name))).exists():
            times = {row["step"]: row["time"] for row in run.history()}
        else:
            lines = re.findall(r"step (\d+)/\d+ at ([\d.]+)", contender.output)
            times = {int(step): float(time) for step, time in lines}
        seconds[name] = [contender.own_seconds(times[a], times[b]) / (b - a) for a, b in itertools.pairwise(MARKS)]
    return seconds


def measure(folder):
    workload = write_workload(folder)
    for procs, label in [(1, "1 process"), (2, "2 processes")][: torch.cuda.device_count() or 2]:
        out = folder / str(procs)
        names = [name for name in (*MODES, *PEERS) if procs > 1 or name != "shared"]
        seconds = step_seconds({name: command_of(name, procs, out / name, workload) for name in names}, out)
        for peer in PEERS:
            yield comparison(f"{label}, vs. {peer}", seconds["normal"], seconds[peer])
        yield comparison(f"{label}, exact vs. normal mode", seconds["exact"], seconds["normal"])
        if procs > 1:
            yield comparison("The same with a share of the threads", seconds["shared"], seconds["normal"])
