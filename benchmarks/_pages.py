"""Writes docs/benchmarks.md and the README's table from the data file and the benchmarks' docstrings."""

import ast

from benchmarks._results import FOLDER, read_results
from tests.support.programs import ROOT

PAGE, README = ROOT / "docs/benchmarks.md", ROOT / "README.md"
START, END = "<!-- Figures: written by `make bench` -->\n", "<!-- End of figures -->\n"

TOPICS = {
    "The training step": ["step", "ddpm_step", "busy", "monitoring", "compiled", "sharding", "plan_memory"],
    "Checkpoints and recovery": ["checkpoint", "recovery", "joining", "goodput", "rendezvous"],
    "Data": ["loader", "streaming", "prepare"],
    "Sweeps": ["halving"],
    "The model families": [
        *("randar_step", "randar_speed", "photographs", "ebm_step", "ebm_evaluations", "flowsr_step"),
        *("jump_savings", "jump_distances", "mira_renderer", "mira_base"),
    ],
}

# Each row of the README's table, and the benchmark and measure that it is copied from.
HEADLINES = {
    "Time lost to a killed node, vs. tuned torchft": ("recovery", "Time lost to a SIGKILL, vs. torchft"),
    "The same, vs. tuned torchrun": ("recovery", "Time lost to a SIGKILL, vs. torchrun"),
    "Stall when a node joins, vs. a broadcast of the 1 GiB of state": ("joining", "Stall, vs. a broadcast"),
    "Stall for a checkpoint of 0.5 GiB, vs. `async_save`": ("checkpoint", "Stall, vs. `async_save`"),
    "A step with guards, metrics and saves, vs. a bare loop": ("step", "1 process, vs. a bare loop"),
    "The same with 2 processes, vs. a bare DDP loop": ("step", "2 processes, vs. a bare loop"),
    "The same with 2 processes, vs. Accelerate": ("step", "2 processes, vs. Accelerate"),
    "The same with 2 processes, vs. Lightning": ("step", "2 processes, vs. Lightning"),
    "A diffusers DDPM's step with 2 processes, vs. Accelerate": ("ddpm_step", "2 processes, vs. Accelerate"),
    "A step in exact mode vs. normal mode, 1 process": ("step", "1 process, exact vs. normal mode"),
    "A step in exact mode vs. normal mode, 2 processes": ("step", "2 processes, exact vs. normal mode"),
    "A sharded step of 201 million parameters, vs. a bare FSDP2 loop": ("sharding", "A step, vs. a bare FSDP2 loop"),
    "RandAR's step vs. the original's method, both compiled": ("randar_step", "Both compiled"),
}

_COMPARISON = ["genk8s", "Compared with", "Time ratio"]
_INTRODUCTION = """# Benchmarks

`make bench` runs every benchmark, on a GPU where there is one. It stores the figures in `benchmarks/results.json`, and
writes this page and the README's table from that file. `make bench ONLY="step recovery"` runs only those two. How well
each family's demo learns is on that family's page.

A **time ratio** is genk8s's time divided by the other's, so below 1 genk8s is faster. It is the median over several
turns, and their range follows in brackets. With four turns or more, the range leaves out the lowest and the highest
quarter. **Parity** means that the median is within 3% of 1, or that it is lower but the range reaches 1.
"""


def _table(header, rows):
    lines = [f"| {' | '.join(cells)} |\n" for cells in (header, *rows)]
    return "".join([lines[0], "|---" * len(header) + "|\n", *lines[1:]])


def _hardware(results):
    """Each machine is named once."""
    names = {}
    for name, result in sorted(results.items()):
        names.setdefault(result["machine"], []).append(f"`{name}`")
    *others, usual = sorted(names, key=lambda machine: len(names[machine]))
    lines = [f"Hardware for {', '.join(names[machine])}: {machine}.\n" for machine in others]
    return "".join([*lines, f"Hardware{' for the rest' if others else ''}: {usual}.\n"])


def _section(name, result):
    summary, _, method = ast.get_docstring(ast.parse((FOLDER / f"{name}.py").read_text())).partition("\n\n")
    if result:
        columns = ["Figure"] if len(result["rows"][0]) == 2 else _COMPARISON
        figures = _table(["Measure", *columns], result["rows"])
    else:
        figures = f"Not measured yet. `make bench ONLY={name}` measures it.\n"
    return f"### {name}\n\n{summary}\n\n{figures}\n{method}\n"


def page(results):
    parts = [_INTRODUCTION, _hardware(results)]
    for topic, names in TOPICS.items():
        parts += [f"## {topic}\n", *(_section(name, results.get(name)) for name in names)]
    return "\n".join(parts)


def _headlines(results):
    rows, used = [], {}
    for label, (name, measure) in HEADLINES.items():
        # A measure may be missing: a machine with one GPU cannot time two processes.
        for row in results[name]["rows"] if name in results else []:
            if row[0] == measure:
                used[name] = results[name]
                rows.append([label, *row[1:]])
    note = "[Benchmarks](docs/benchmarks.md) has the methods and more figures.\n"
    if not rows:
        return note
    return f"{_table(['Measure', *_COMPARISON], rows)}\nBelow 1x, genk8s is faster. {_hardware(used)}{note}"


def readme(text, results):
    """The README's text with the part between its two marks written anew."""
    before, rest = text.split(START)
    _, after = rest.split(END)
    return f"{before}{START}\n{_headlines(results)}\n{END}{after}"


def write_pages():
    results = read_results()
    PAGE.write_text(page(results))
    README.write_text(readme(README.read_text(), results))
