"""Run the named benchmarks, or all, each in a process of its own, and write their figures to the manual.

A benchmark is a module here. Its docstring is its method, and `measure(folder)` yields the rows of its table: either
(measure, figure) or (measure, genk8s, peer, ratio).
"""

import argparse
import importlib
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import pytest

from benchmarks._pages import write_pages
from benchmarks._results import NAMES, record, this_machine
from tests.support.isolation import isolate


def run(name):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        isolate(patch, Path(folder))
        module, rows, begun = importlib.import_module(f"benchmarks.{name}"), [], time.monotonic()
        print(f"\n{name}: {module.__doc__.splitlines()[0]}", flush=True)
        for row in module.measure(Path(folder)):
            rows.append([str(cell) for cell in row])
            print("  " + " | ".join(rows[-1]), flush=True)
        record(name, rows, this_machine())
        print(f"  (took {time.monotonic() - begun:.0f} s)")


def succeeds(name):
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
    return process.exitcode == 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--pages-only", action="store_true", help="measure nothing, and write the pages again")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"There is no benchmark {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    failed = [] if options.pages_only else [name for name in options.names or NAMES if not succeeds(name)]
    write_pages()
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
