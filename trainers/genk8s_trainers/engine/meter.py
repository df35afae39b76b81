"""The means of a window of steps. Scalars stay on the device until the window is read."""

import dataclasses
import statistics

import torch
from torch import Tensor

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.batches import Scalars
from genk8s_trainers.monitoring.phase_clock import Clock, Phase


@dataclasses.dataclass
class Window:
    scalars: dict[str, float]
    """The loss and the family's other scalars, over all ranks."""
    grad_norm: float
    step_seconds: float
    phase_seconds: dict[str, float]
    """This rank's totals since it began."""
    slowest_rank: int
    slowest_ratio: float
    """That rank's own work over the median rank's."""


class Meter:
    def __init__(self, world: World, clock: Clock) -> None:
        self._world, self._clock = world, clock
        self._sums: Scalars = {}
        self._norms: list[Tensor] = []
        self._before = clock.phase_seconds()
        self._is_profiled = False

    def note_profiling(self) -> None:
        """The profiler slows one rank down, so this window says nothing about which is slow."""
        self._is_profiled = True

    def add(self, shares: Scalars, norm: Tensor) -> None:
        for name, share in shares.items():
            self._sums[name] = self._sums[name] + share if name in self._sums else share
        self._norms.append(norm)

    def read(self) -> Window:
        """Close the window. All ranks must call this together."""
        steps = len(self._norms)
        sums = {name: float(total) for name, total in self._sums.items()}
        # An overflow in fp16 is routine and is counted elsewhere, so it should not hide the other norms.
        norm = float(torch.stack(self._norms).nan_to_num(torch.nan, torch.nan).nanmean())
        self._sums, self._norms = {}, []

        totals = self._clock.phase_seconds()
        spent = {phase: totals[phase] - self._before[phase] for phase in totals}
        self._before = totals

        with self._clock.during(Phase.COMMUNICATION):
            ranks = self._world.gather({"sums": sums, "work": spent[Phase.DATA] + spent[Phase.COMPUTE]})
        work, self._is_profiled = [1.0 if self._is_profiled else rank["work"] for rank in ranks], False
        return Window(
            scalars={name: sum(rank["sums"].get(name, 0.0) for rank in ranks) / steps for name in sums},
            grad_norm=norm,
            step_seconds=sum(spent.values()) / steps,
            phase_seconds=totals,
            slowest_rank=work.index(max(work)),
            slowest_ratio=max(work) / max(statistics.median_low(work), 1e-9),
        )
