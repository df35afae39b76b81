"""A step of the demo when other programs want the same cores, vs. OpenMP's default of threads that spin.

One process of `genk8s run` uses all cores. Its idle threads sleep after 1,000 spins, a number chosen on ebm's demo.
Those of the run that it is compared with get the default of 300,000. On the busy machine there is one endless loop for
each core, so a fair share would double the step. The two runs take turns and are timed as in `step`.
"""

import contextlib
import subprocess
import sys

from benchmarks._turns import comparison
from benchmarks.step import command_of, step_seconds
from genk8s_trainers.utils.process import usable_cores

WAITS = {"sleeping": [], "spinning": ["env", "GOMP_SPINCOUNT=300000"]}


@contextlib.contextmanager
def endless_loops(count):
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        yield


def measure(folder):
    seconds = {}
    for machine, loops in {"Idle": 0, "Busy": usable_cores()}.items():
        out = folder / machine
        commands = {name: [*prefix, *command_of("normal", 1, out / name, None)] for name, prefix in WAITS.items()}
        with endless_loops(loops):
            seconds[machine] = times = step_seconds(commands, out)
        yield comparison(f"{machine} machine, vs. threads that spin", times["sleeping"], times["spinning"])
    yield comparison("Busy vs. idle machine", seconds["Busy"]["sleeping"], seconds["Idle"]["sleeping"])
