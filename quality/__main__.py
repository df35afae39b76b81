"""Train the named demos, or all that have a module here, and hold each to its bars.

A module has `judge(folder)`, which trains what it needs there and yields a `Bar` for each figure. The folders, with
their runs and images, stay in runs/quality until the next call.
"""

import importlib
import pkgutil
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.isolation import isolate
from tests.support.programs import ROOT

NAMES = sorted({module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])} - {"__main__", "bar"})


def passes(name):
    shutil.rmtree(folder := ROOT / "runs/quality" / name, ignore_errors=True)
    folder.mkdir(parents=True)
    met = []
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder)
        for bar in importlib.import_module(f"quality.{name}").judge(folder):
            print(f"{name}: {bar}", flush=True)
            met.append(bar.is_met)
    return bool(met) and all(met)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no bar for {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    failed = [name for name in sys.argv[1:] or NAMES if not passes(name)]
    sys.exit(f"Below the bar: {', '.join(failed)}" if failed else 0)
