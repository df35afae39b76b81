"""The memory that `genk8s plan --gpus 0` counts, vs. the peak resident size of a real worker on the CPU.

Each row is a family's main preset in float32 on made-up data, with a batch that two cores can train. RandAR is cut to 8
blocks of width 512. The plan is made without those data. The run makes a save after its first step, and is measured by
the kernel (`VmHWM`) after its second. From that is taken the peak of a worker that trains the family's `tiny` preset,
which stands for Python, torch and the other libraries.

What is measured and not counted is the gaps in the C library's heap, and the workspaces inside oneDNN and gloo.
"""

import json
import re
import shutil
import subprocess
from pathlib import Path

from benchmarks._time_sharing import Program
from benchmarks.gpu.made_up import made_up_settings
from genk8s_trainers.family import MAIN_PRESET, find_family
from tests.support.programs import program, wait_for

_RANDAR = ["model.dim=512", "model.n_layer=8", "model.n_head=8", "train.global_batch=8", "train.micro_batch=4"]
_SHARDED = ["train.shard=true", "train.checkpoint_activations=true", "ema.decay=0.999"]
CASES = {
    "randar, 2 passes of 4": ("randar", 1, _RANDAR),
    "jump, 1 pass of 4": ("jump", 1, ["train.global_batch=4", "train.micro_batch=4"]),
    "flowsr, 2 passes of 1": ("flowsr", 1, ["train.global_batch=2", "train.micro_batch=1"]),
    "randar, exact, 2 processes": ("randar", 2, [*_RANDAR, "train.exact=true"]),
    "randar, sharded over 2, activations checkpointed": ("randar", 2, [*_RANDAR, *_SHARDED]),
}
_COMMON = ["train.steps=1000", "train.precision=fp32", "train.device=cpu", "log.every_steps=1", "metrics.port=null"]
_COMMON += ["checkpoint.keep_steps=1", "checkpoint.every_seconds=0", "recovery.hang_seconds=3600"]


def _resident_bytes(folder, family, preset, procs, settings):
    command = [program("genk8s"), "run", family, "--preset", preset, "--procs", str(procs), "--out", folder / "run"]
    run = Program([*command, *settings, *_COMMON], folder / "log")
    try:
        wait_for(lambda: run.has_printed("step 2/1000 "), "two steps", 1200, pause=0.2)
        statuses = (Path(f"/proc/{worker.pid}/status").read_text() for worker in run.workers())
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024
    finally:
        run.kill()
        shutil.rmtree(folder / "run", ignore_errors=True)


def _planned_bytes(family, procs, settings):
    command = [program("genk8s"), "plan", family, "--gpus", "0", "--procs", str(procs), "--json", *settings, *_COMMON]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["memory"]["bytes"]


def measure(folder):
    data, empty = {}, {}
    for name, (family, procs, settings) in CASES.items():
        if family not in data:
            data[family] = made_up_settings(find_family(family), MAIN_PRESET, folder / family)
            empty[family] = _resident_bytes(folder, family, "tiny", 1, [])
        measured = _resident_bytes(folder, family, MAIN_PRESET, procs, [*data[family], *settings]) - empty[family]
        planned = _planned_bytes(family, procs, settings)
        yield name, f"{planned / 2**30:.2f} GiB", f"{measured / 2**30:.2f} GiB", f"{planned / measured:.2f}x the memory"
