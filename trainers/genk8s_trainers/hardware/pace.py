"""Telling a node that stays much slower in compute than the rest. Every doubt counts in the node's favour."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from genk8s_trainers.config.schema import RecoveryConfig
from genk8s_trainers.distributed.world import World
from genk8s_trainers.hardware.records import Defect, Finding
from genk8s_trainers.utils.formatting import duration

WINDOW_STEPS = 20
_FEWEST_WINDOWS = 2
_WORTHWHILE = 0.9
"""Without a spare, a step must be expected to shrink to this share of its time."""


class Load(NamedTuple):
    """What a rank has to compute in a step."""

    samples: int
    passes: int

    def times(self, other: "Load") -> float:
        """At most how many times as long as `other` it takes. A pass may cost the same whatever its size."""
        return max(1.0, self.samples / other.samples, self.passes / other.passes)


@dataclasses.dataclass
class Timing:
    """A rank's seconds a step, or the highest of a node's ranks."""

    compute: float
    data: float
    load: Load


Loads = Callable[[int], list[Load]]
"""The load of each rank in a group of this size."""


class Pace:
    """One rank's, for one attempt. `nodes` names each rank's machine."""

    def __init__(self, world: World, nodes: Sequence[str], loads: Loads, recovery: RecoveryConfig) -> None:
        self.finding: Finding | None = None
        """Set for as long as this rank's node is slow."""
        self._world, self._nodes, self._loads, self._recovery = world, nodes, functools.cache(loads), recovery
        # Ranks on one machine share its cores, and no eviction could part them.
        self._is_on = len(set(nodes)) > 1
        self._steps: list[tuple[float, float] | None] = []
        self._window_began = self._slow_since = time.monotonic()
        self._slow_windows = 0

    @property
    def is_due(self) -> bool:
        return len(self._steps) >= WINDOW_STEPS

    def add(self, compute_seconds: float, data_seconds: float) -> None:
        if self._is_on:
            self._steps.append(None if torch.autograd._profiler_enabled() else (compute_seconds, data_seconds))

    def review(self) -> None:
        """All ranks call it together, when it is due."""
        steps, self._steps, own = [step for step in self._steps if step], [], None
        if len(steps) > WINDOW_STEPS / 2:
            # The lower quartile leaves out steps that compiled, or shared the host with an upload.
            compute, data = zip(*steps, strict=True)
            own = sorted(compute)[len(compute) // 4], statistics.fmean(data)
        ranks, node = self._world.gather(own), self._nodes[self._world.rank]
        began, self._window_began = self._window_began, time.monotonic()
        nodes = timings_by_node(self._nodes, ranks, self._loads(len(ranks))) if all(ranks) else {}
        if not nodes or (ratio := slowness_of(node, nodes)) < self._recovery.slow_ratio:
            self._slow_windows, self.finding = 0, None
            return
        self._slow_since = self._slow_since if self._slow_windows else began
        self._slow_windows += 1
        seconds = self._window_began - self._slow_since
        if self._slow_windows >= _FEWEST_WINDOWS and seconds >= self._recovery.slow_seconds:
            reason = f"Node {node} took {ratio:.1f} times as long to compute as the others, for {duration(seconds)}."
            is_faster = is_faster_without(node, nodes, self._loads(len(ranks) - self._nodes.count(node)))
            self.finding = Finding(node, Defect.SLOW, reason, is_faster_without=is_faster)


def timings_by_node(names: Sequence[str], seconds: Sequence[Sequence[float]], loads: list[Load]) -> dict[str, Timing]:
    nodes: dict[str, Timing] = {}
    for name, (compute, data), load in zip(names, seconds, loads, strict=True):
        known = nodes.get(name, Timing(compute, data, load))
        nodes[name] = Timing(max(known.compute, compute), max(known.data, data), _highest([known.load, load]))
    return nodes


def slowness_of(node: str, nodes: dict[str, Timing]) -> float:
    """Its time over that of the median other node. A larger load excuses it, and a smaller one does not accuse it."""
    own, others = nodes[node], (timing for name, timing in nodes.items() if name != node)
    return statistics.median(own.compute / max(each.compute * own.load.times(each.load), 1e-9) for each in others)


def is_faster_without(node: str, nodes: dict[str, Timing], loads: list[Load]) -> bool:
    """`loads` are those that the other ranks would then have."""
    load = _highest(loads)
    then = max((each.compute + each.data) * load.times(each.load) for name, each in nodes.items() if name != node)
    return then < _WORTHWHILE * nodes[node].compute


def _highest(loads: Sequence[Load]) -> Load:
    return Load(max(load.samples for load in loads), max(load.passes for load in loads))
