"""A step of a user's own model, `examples/ddpm.py`, vs. the same model in an Accelerate script.

Both read the example's `Dataset` in the training process, use fused AdamW with the same threads, clip,
average the weights, log every 10 steps and save every 20. They take turns and are timed as in `step`.
"""

import sys

import torch

from benchmarks._ddpm_peer import FAMILY
from benchmarks._turns import comparison
from benchmarks.step import SETTINGS, STEPS, step_seconds
from tests.support.programs import program


def measure(folder):
    for procs, label in [(1, "1 process"), (2, "2 processes")][: torch.cuda.device_count() or 2]:
        out = folder / str(procs)
        commands = {
            "genk8s": [program("genk8s"), "run", FAMILY, "--procs", str(procs), "--out", out / "genk8s", *SETTINGS],
            "peer": [sys.executable, "-m", "benchmarks._ddpm_peer", str(procs), str(STEPS), out / "peer"],
        }
        seconds = step_seconds(commands, out)
        yield comparison(f"{label}, vs. Accelerate", seconds["genk8s"], seconds["peer"])
