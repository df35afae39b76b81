"""A measured figure beside the bound that it must keep."""

import dataclasses
import math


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
        stated = " and ".join(f"{words} {bound:g}" for words, bound in bounds if math.isfinite(bound))
        return f"{'ok' if self.is_met else 'FAILED':<7}{self.measure}: {self.figure:.3g} ({stated})"
