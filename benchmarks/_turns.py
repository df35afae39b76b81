"""Comparing contenders that take turns. A machine's speed drifts, so no contender may have a fixed place in line."""

import random
import statistics

PARITY = 0.03
"""Ratios this near to 1 are reported as parity, however well the turns agree."""


def shuffled(contenders):
    return random.sample(list(contenders), len(contenders))


def take_turns(contenders, turns):
    """Call each function of a dictionary once a turn, in a new order each time. Returns their results by name."""
    results = {name: [] for name in contenders}
    for _ in range(turns):
        for name in shuffled(contenders):
            results[name].append(contenders[name]())
    return results


def ratio(ours, theirs):
    """Describe two lists of seconds, which are paired by turn."""
    ratios = sorted(own / other for own, other in zip(ours, theirs, strict=True))
    middle, outliers = statistics.median(ratios), len(ratios) // 4
    low, high = ratios[outliers], ratios[-1 - outliers]
    # A lead must show in nearly every turn to be claimed. A loss is shown however noisy the turns are.
    verdict = "parity" if middle < 1 <= high or abs(middle - 1) <= PARITY else f"{middle:.2f}x"
    return f"{verdict} ({low:.2f} to {high:.2f})"


def comparison(measure, ours, theirs):
    """A table's row for two lists of seconds."""
    return measure, _duration(statistics.median(ours)), _duration(statistics.median(theirs)), ratio(ours, theirs)


def _duration(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.3g} s"
