"""The data file, which holds each benchmark's latest rows and the machine that they were measured on."""

import json
import platform
import re
from pathlib import Path

from filelock import FileLock

from tests.support.programs import ROOT

FOLDER = Path(__file__).parent
RESULTS = FOLDER / "results.json"
NAMES = sorted(path.stem for path in FOLDER.glob("[a-z]*.py"))


def this_machine():
    import torch

    from genk8s_trainers.utils.process import usable_cores

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    name = re.sub(r"\((R|TM)\)| Processor", "", processor[1]) if processor else platform.machine()
    return f"{usable_cores()} cores of {name}, {gpu}, torch {torch.__version__.partition('+')[0]}"


def read_results():
    return json.loads(RESULTS.read_text())


def record(name, rows, machine):
    with FileLock(ROOT / ".tools/benchmarks.lock"):
        results = read_results() | {name: {"machine": machine, "rows": rows}}
        RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
