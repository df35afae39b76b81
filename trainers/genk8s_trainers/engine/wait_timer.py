"""Timing how long a rank waits for the others' gradients."""

from typing import Any

import torch

from genk8s_trainers.monitoring.phase_clock import Clock, Phase


class WaitTimer:
    """On a CPU the host's clock tells. A GPU runs behind the host, so there CUDA events do."""

    def __init__(self, device: torch.device, clock: Clock) -> None:
        self._is_cuda, self._clock = device.type == "cuda", clock
        self._events: list[tuple[Any, Any]] = []

    def begin(self) -> None:
        if self._is_cuda:
            self._events.append((torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)))
            self._events[-1][0].record()
        if self._clock.phase == Phase.COMPUTE:
            self._clock.enter(Phase.COMMUNICATION)

    def end(self) -> None:
        if self._events:
            # The host stays in the phase, because it may block behind the reduction at any later point of the step.
            self._events[-1][1].record()
        elif self._clock.phase == Phase.COMMUNICATION:
            self._clock.enter(Phase.COMPUTE)

    def take_device_seconds(self) -> float:
        """How long the GPU has waited since the last call. Call it when the GPU has caught up with the host."""
        events, self._events = self._events, []
        return float(sum(start.elapsed_time(end) for start, end in events if end.query()) / 1000)
