"""Run the named benchmarks, or all, each in a process of its own, and record their figures in the manual.

A benchmark is a module here. Its docstring is its method, and `measure(folder)` yields (measure, figure) rows.
"""

import importlib
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks._page import NAMES, record
from tests.support.isolation import isolate


def run(name):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        isolate(patch, Path(folder))
        module, rows, begun = importlib.import_module(f"benchmarks.{name}"), [], time.monotonic()
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for measure, figure in module.measure(Path(folder)):
            rows.append((measure, figure))
            print(f"  {measure}: {figure}", flush=True)
        record(name, rows)
        print(f"  (took {time.monotonic() - begun:.0f} s)")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    failed = []
    for name in sys.argv[1:] or NAMES:
        process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        process.start()
        process.join()
        failed += [name] * bool(process.exitcode)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
