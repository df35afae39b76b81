"""The step of RandAR's demo in exact mode, beside the normal mode.

It is the median over 100 steps, in slices of 8 samples. Exact mode always has one thread a process.
"""

import statistics

from genk8s_trainers.runs import Run
from tests.support.programs import genk8s

SETTINGS = ("train.steps=100", "train.micro_batch=8", "log.every_steps=5", "preview.every_steps=0", "metrics.port=null")


def measure(folder):
    for procs in (1, 2):
        seconds = {}
        for exact in (False, True):
            out = folder / f"{procs}-{exact}"
            genk8s("run", "randar", "--procs", procs, "--out", out, *SETTINGS, f"train.exact={exact}")
            seconds[exact] = statistics.median(row["step_seconds"] for row in Run(str(out)).history())
        figures = f"{seconds[True] * 1000:.0f} ms beside {seconds[False] * 1000:.0f} ms"
        yield f"Exact mode, --procs {procs}", f"{figures} ({seconds[True] / seconds[False]:.2f}x)"
