"""Writing the figures and their methods into the manual, where those of the other benchmarks stay."""

import ast
import platform
import re
from pathlib import Path

from filelock import FileLock

from tests.support.programs import ROOT

PAGE = ROOT / "docs/benchmarks.md"
NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
_HEAD = """# Benchmarks

`make bench` measures all of these, on a GPU where there is one, and writes this page. `make bench ONLY="name ..."`
renews some. How well each family's demo learns is on that family's page.

| Benchmark | Measure | Figure |
|---|---|---|
"""


def this_machine():
    import torch

    from genk8s_trainers.engine.machine import usable_cores

    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    name = processor[1] if processor else platform.machine()
    return f"{usable_cores()} cores of {name}, {gpu}, torch {torch.__version__.partition('+')[0]}"


def recorded(text):
    """Each benchmark's rows and machine."""
    found = {}
    for name in NAMES:
        rows = re.findall(rf"^\| \[{name}\]\(#{name}\) \| (.*) \| (.*) \|$", text, re.MULTILINE)
        if rows:
            found[name] = rows, re.search(rf"^### {name}$.*?^Measured on (.*?)\.$", text, re.MULTILINE | re.DOTALL)[1]
    return found


def render(found):
    table, methods = [], []
    for name, (rows, machine) in sorted(found.items()):
        table += [f"| [{name}](#{name}) | {measure} | {figure} |\n" for measure, figure in rows]
        method = ast.get_docstring(ast.parse(Path(__file__).with_name(f"{name}.py").read_text()))
        methods.append(f"\n### {name}\n\n{method}\n\nMeasured on {machine}.\n")
    return "".join([_HEAD, *table, "\n## Methods\n", *methods])


def record(name, rows):
    with FileLock(ROOT / ".tools/benchmarks.lock"):
        PAGE.write_text(render(recorded(PAGE.read_text()) | {name: (rows, this_machine())}))
