"""The noise levels, and the subsets that sampling visits. This uses plain floats, so the client needs no torch."""

import dataclasses
import itertools
import math
import operator
import re

from genk8s_trainers.errors import UserError


@dataclasses.dataclass(frozen=True)
class Level:
    t: int
    """The level's number in the training schedule, which the network takes as its timestep."""
    signal: float
    """The share of the data's variance that is left, alpha-bar."""
    signal_before: float
    """The same at the next cleaner level that is visited, or 1."""
    least_variance: float
    """The posterior's variance. At the cleanest level that is 0, so the next level's is used to keep its log finite."""

    @property
    def beta(self) -> float:
        return 1 - self.signal / self.signal_before

    @property
    def sigma(self) -> float:
        return math.sqrt(1 - self.signal)

    @property
    def posterior_variance(self) -> float:
        return self.beta * (1 - self.signal_before) / (1 - self.signal)

    @property
    def posterior_weights(self) -> tuple[float, float]:
        """The weights of the clean sample and of the noisy one in the posterior's mean (Ho et al., 2020, eq. 7)."""
        clean, noisy = self.beta * self.signal_before**0.5, (1 - self.signal_before) * (1 - self.beta) ** 0.5
        return clean / (1 - self.signal), noisy / (1 - self.signal)


def levels_of(schedule: str, count: int, respacing: str = "") -> list[Level]:
    """Return the levels that `respacing` keeps, from the cleanest to the noisiest."""
    signals = list(itertools.accumulate((1 - beta for beta in _betas(schedule, count)), operator.mul))
    kept = kept_levels(count, respacing)
    before = [1.0, *(signals[t] for t in kept[:-1])]
    levels = [Level(t, signals[t], cleaner, 0.0) for t, cleaner in zip(kept, before, strict=True)]
    return [
        dataclasses.replace(level, least_variance=level.posterior_variance or levels[1].posterior_variance)
        for level in levels
    ]


def _betas(schedule: str, count: int) -> list[float]:
    if schedule == "linear":
        return [(0.1 + 19.9 * t / (count - 1)) / count for t in range(count)]
    curve = [math.cos((t / count + 0.008) / 1.008 * math.pi / 2) ** 2 for t in range(count + 1)]
    return [min(1 - after / before, 0.999) for before, after in itertools.pairwise(curve)]


def kept_levels(count: int, respacing: str) -> list[int]:
    text = "".join(respacing.split())
    named = f"sample.respacing={text[:40]}"
    if not re.fullmatch(r"|ddim\d{1,9}|\d{1,9}(,\d{1,9})*", text, re.ASCII):
        raise UserError(f"{named} is not a choice of levels. Write it as 100, as 10,15,20 or as ddim25.")
    if text.startswith("ddim"):
        strided = (range(0, count, stride) for stride in range(1, count))
        if not (kept := list(next((levels for levels in strided if len(levels) == int(text[4:])), ()))):
            raise UserError(f"{named}: no stride gives that many of {count} levels. Choose a divisor, or omit `ddim`.")
    else:
        kept, start, wanted = [], 0, [int(part) for part in text.split(",")] if text else [count]
        for section, number in enumerate(wanted):
            length = count // len(wanted) + (section < count % len(wanted))
            if number > length:
                raise UserError(f"{named} takes {number} of a section's {length} levels. Lower it.")
            # Accumulate the stride as the original does. Multiplying would round some ties the other way.
            places = itertools.accumulate(itertools.repeat((length - 1) / max(number - 1, 1)), initial=0.0)
            kept += [start + round(place) for place in itertools.islice(places, number)]
            start += length
    if len(kept) < 2:
        raise UserError(f"{named} keeps fewer than 2 levels. Raise it.")
    return kept
