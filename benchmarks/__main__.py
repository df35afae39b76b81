"""Run the named benchmarks, or all, each in a process of its own, and print their figures."""

import importlib
import multiprocessing
import pkgutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.isolation import isolate

NAMES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name[0] != "_"]


def run(name):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        isolate(patch, Path(folder))
        module = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {name}: {module.__doc__.splitlines()[0]}\n", flush=True)
        for measure, figure in module.measure(Path(folder)):
            print(f"| {measure} | {figure} |", flush=True)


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
