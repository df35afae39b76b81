"""Training a demo, and a measured figure beside the bound that it must keep."""

import dataclasses
import json
import math
import time

from tests.support.programs import genk8s


def trained(family, run, *settings, preset="demo"):
    begun = time.monotonic()
    genk8s("run", family, "--preset", preset, "--out", run, "metrics.port=null", *settings)
    print(f"{family}: trained {run.name} in {time.monotonic() - begun:.0f} s", flush=True)
    return run


def scores_of(run, *settings):
    return json.loads(genk8s("eval", run, "--json", *settings).stdout)["scores"]


@dataclasses.dataclass
class Bar:
    measure: str
    figure: float
    at_least: float = -math.inf
    at_most: float = math.inf

    @property
    def is_met(self):
        return self.at_least <= self.figure <= self.at_most

    def __str__(self):
        bounds = (("at least", self.at_least), ("at most", self.at_most))
        stated = " and ".join(f"{words} {bound:.4g}" for words, bound in bounds if math.isfinite(bound))
        return f"{'ok' if self.is_met else 'FAILED':<7}{self.measure}: {self.figure:.4g} ({stated})"
