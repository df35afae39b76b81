"""Train the demo of the named families, or of all that have a module here, and hold each to its bars.

A module has `judge(run, folder)`, which yields a `Bar` for each figure. It may have `settings(folder)`, which makes
data there and returns overrides for the demo.
"""

import importlib
import pkgutil
import sys
import tempfile
import time
from pathlib import Path

import pytest

from genk8s_trainers.family import family_names
from tests.support.isolation import isolate
from tests.support.programs import genk8s

MODULES = {module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)])}
NAMES = [name for name in family_names() if name in MODULES]


def passes(family):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder := Path(name))
        module = importlib.import_module(f"quality.{family}")
        settings = module.settings(folder) if hasattr(module, "settings") else []
        print(f"{family}: training the demo", flush=True)
        begun = time.monotonic()
        genk8s("run", family, "--preset", "demo", "--out", folder / "run", "metrics.port=null", *settings)
        print(f"{family}: trained in {time.monotonic() - begun:.0f} s", flush=True)
        bars = list(module.judge(folder / "run", folder))
    print(*(f"{family}: {bar}" for bar in bars), sep="\n", flush=True)
    return bool(bars) and all(bar.is_met for bar in bars)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"There is no bar for {', '.join(unknown)}. Choose from: {', '.join(NAMES)}.")
    if not sys.argv[1:] and (unjudged := [name for name in family_names() if name not in NAMES]):
        print(f"No bar is stated for: {', '.join(unjudged)}")
    failed = [name for name in sys.argv[1:] or NAMES if not passes(name)]
    sys.exit(f"Below the bar: {', '.join(failed)}" if failed else 0)
