"""A whole step of `genk8s run`, beside a bare DDP loop, Lightning and Accelerate.

All train the model of RandAR's demo with fused AdamW, on 64 samples a step, with the same threads and allocator.
The bare loop only computes and updates. The others also clip, log every 10 steps and save every 20, and genk8s has its
launcher, guards and metrics on. A figure is the mean of 40 steps after 10 to warm up, in the fastest of 3 turns.
The range is that of the ratio from turn to turn: where it spans the goal, the machine is too noisy to decide.
Two processes on two cores leave nothing idle, so the launcher, the saves and the ranks' agreement on whether to stop,
which takes about 2 ms a step over gloo, all come out of the step.
"""

import json
import subprocess

import torch

from benchmarks._peers import BATCH, LOG_EVERY, SAVE_EVERY, STEPS, WARM_UP
from genk8s_trainers.runs import Run
from tests.support.programs import ROOT, genk8s, program

TURNS = 3
SETTINGS = [f"train.{key}={BATCH}" for key in ("global_batch", "micro_batch")]
SETTINGS += [f"train.steps={STEPS}", f"log.every_steps={LOG_EVERY}", f"checkpoint.every_steps={SAVE_EVERY}"]
SETTINGS += ["preview.every_steps=0", "metrics.port=0", "optim.spike_norm=100", "optim.spike_after=0"]


def ours(out, procs):
    genk8s("run", "randar", "--procs", procs, "--out", out, *SETTINGS)
    times = {row["step"]: row["time"] for row in Run(str(out)).history()}
    return (times[STEPS] - times[WARM_UP]) / (STEPS - WARM_UP)


def peers(out, procs):
    out.mkdir()
    command = [program("torchrun"), "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={procs}"]
    done = subprocess.run([*command, "-m", "benchmarks._peers", out], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads((out / "seconds.json").read_text())


def measure(folder):
    for procs in (1, 2)[: torch.cuda.device_count() or 2]:
        turns = [
            {"genk8s": ours(folder / f"ours-{procs}-{turn}", procs), **peers(folder / f"peers-{procs}-{turn}", procs)}
            for turn in range(TURNS)
        ]
        seconds = {name: min(turn[name] for turn in turns) for name in turns[0]}
        own = seconds.pop("genk8s")
        for name, peer in seconds.items():
            goal = "at most 1.03x" if name == "a bare loop" else "below 1x"
            ratios = [turn["genk8s"] / turn[name] for turn in turns]
            ratio = f"{own / peer:.2f}x, range {min(ratios):.2f} to {max(ratios):.2f}"
            figure = f"{own * 1000:.0f} ms beside {peer * 1000:.0f} ms ({ratio}; goal: {goal})"
            yield f"`--procs {procs}`, beside {name}", figure
