"""Run the tests that need a GPU, and measure the step of each family's main preset in the time that remains."""

import argparse
import dataclasses
import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from benchmarks._results import this_machine
from benchmarks.gpu.made_up import made_up_settings
from benchmarks.gpu.measuring import OUT_OF_TIME, Row, measure_apart
from genk8s_trainers.family import family_names, find_family
from genk8s_trainers.utils.process import usable_cores
from tests.support.isolation import isolate
from tests.support.programs import ROOT

_TESTS_SHARE = 0.5
_MOST_TEST_WORKERS = 6
_NO_CONVOLUTIONS = "left out: no convolutions"
_COLUMNS = "Family", "Preset", "compile", "channels_last", "Batch", "Step", "TFLOP/s", "MFU", "Peak memory", "Note"


def run_tests(seconds, selection=("-m", "gpu")):
    """How the tests ended. They mostly wait for the compiler, so several share the GPU."""
    command = [sys.executable, "-m", "pytest", "--numprocesses", str(min(_MOST_TEST_WORKERS, usable_cores()))]
    tests = subprocess.Popen([*command, "--dist", "worksteal", *selection], cwd=ROOT, start_new_session=True)
    try:
        return "failed" if tests.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return f"did not finish in {seconds:.0f} s"
    finally:
        # After an interrupt, pytest still reports the tests that it has finished.
        for number in (signal.SIGINT, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(tests.pid, number)
                tests.wait(10)


def planned_rows(presets):
    """The most useful come first: each preset as it is, and compiling last, because it may take minutes a row."""
    own = {name: find_family(name).resolve(preset, None, []).train.channels_last for name, preset in presets.items()}
    return [
        Row(name, preset, is_compiled, own[name] != is_changed)
        for is_compiled in (False, True)
        for is_changed in (False, True)
        for name, preset in presets.items()
    ]


def measured_rows(presets, options, folder, deadline):
    @functools.cache
    def settings_of(name):
        made_up = made_up_settings(find_family(name), presets[name], folder / name)
        return [*made_up, f"train.device={options.device}", *options.settings]

    without_convolutions = set()
    for row in planned_rows(presets):
        if row.channels_last and row.family in without_convolutions:
            yield dataclasses.replace(row, note=_NO_CONVOLUTIONS)
        elif time.monotonic() >= deadline:
            yield dataclasses.replace(row, note=OUT_OF_TIME)
        else:
            yield (row := measure_apart(row, settings_of(row.family), options.row_seconds, deadline))
            if not row.has_convolutions:
                without_convolutions.add(row.family)


def line_of(row):
    cells = [
        row.family,
        row.preset,
        *("on" if is_on else "off" for is_on in (row.compile, row.channels_last)),
        str(row.batch or ""),
        f"{row.step_seconds * 1000:,.1f} ms" if row.step_seconds else "",
        f"{row.flops_per_step / row.step_seconds / 1e12:.3g}" if row.step_seconds else "",
        f"{row.mfu:.1%}" if row.mfu else "",
        f"{row.peak_bytes / 1e9:.1f} GB" if row.peak_bytes else "",
        row.note,
    ]
    return f"| {' | '.join(cells)} |"


def report_of(heading, rows):
    lines = [heading, "", f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|"]
    lines += map(line_of, sorted(rows, key=lambda row: (row.family, row.compile, row.channels_last)))
    if late := [row for row in rows if row.note == OUT_OF_TIME]:
        names = " ".join(sorted({row.family for row in late}))
        lines += ["", f'Time ran out for {len(late)} of {len(rows)} rows. Add ONLY="{names}", and raise BUDGET.']
    return "\n".join(lines) + "\n"


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("settings", nargs="*", metavar="KEY=VALUE", help="settings for every preset")
    add("--only", nargs="+", choices=family_names(), help="measure these families, and run no tests")
    add("--budget", type=float, default=540, help="seconds for the tests and the measurements together")
    add("--row-seconds", type=float, default=2, help="how long the steps of one row are timed")
    add("--preset", help="by default each family's main one")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries this program, and runs no tests")
    add("--out", type=Path, default=ROOT / "runs/test-gpu.md", help="where the table is written")
    return parser.parse_args(arguments)


def main(arguments=None):
    """Returns what went wrong, if anything did."""
    options = parse(arguments)
    deadline = time.monotonic() + options.budget
    if options.device == "cuda" and not torch.cuda.is_available():
        advice = "Check the driver" if torch.backends.cuda.is_built() else "Install its CUDA build"
        return f"This needs a GPU, and torch {torch.__version__} finds none. {advice}, or use `make test`."
    is_testing = options.device == "cuda" and not options.only
    tests = run_tests(options.budget * _TESTS_SHARE) if is_testing else "were not run"
    presets = {name: options.preset or find_family(name).main_preset for name in options.only or family_names()}
    changed = f" Settings: {' '.join(options.settings)}." if options.settings else ""
    heading, rows = f"{this_machine()}. The tests {tests}.{changed}", []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        isolate(patch, Path(folder))
        for row in measured_rows(presets, options, Path(folder), deadline):
            rows.append(row)
            print(line_of(row), flush=True)
            options.out.write_text(report_of(heading, rows))
    print(f"\n{report_of(heading, rows)}\nWritten to {options.out}")
    if is_testing and tests != "passed":
        return f"The tests {tests}."
    if missing := sum(not row.step_seconds and row.note != _NO_CONVOLUTIONS for row in rows):
        return f"{missing} of {len(rows)} rows have no figures. Their notes say why."
    return None


if __name__ == "__main__":
    # The tests and the rows run in sessions of their own, so this process must live long enough to end them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
