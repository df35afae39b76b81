"""Where the time goes in a trace of torch's profiler, which is in Chrome's trace event format."""

import collections
import dataclasses
import gzip
import json
from typing import Any

from genk8s_trainers.runs.profiles import Profile

_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_PARTS = {"autograd::engine::evaluate_function": "backward", "Optimizer.step#": "optimizer"}
_MOST_LISTED = 12


@dataclasses.dataclass
class Slice:
    name: str
    category: str
    thread: tuple[object, object]
    start: float
    seconds: float


def slices_of(compressed: bytes) -> list[Slice]:
    def compact(event: dict[str, Any]) -> Any:
        # An event's dictionary would take several times the memory of its text.
        if event.get("ph") != "X":
            return event
        place = event["pid"], event["tid"]
        return Slice(event["name"], event.get("cat", ""), place, event["ts"] / 1e6, event["dur"] / 1e6)

    events = json.loads(gzip.decompress(compressed), object_hook=compact, strict=False)["traceEvents"]
    return sorted((each for each in events if isinstance(each, Slice)), key=lambda each: (each.start, -each.seconds))


def summary_of(profile: Profile, slices: list[Slice]) -> dict[str, Any]:
    """All times are means over the recorded steps."""
    kernels = [each for each in slices if each.category in _ON_DEVICE]
    timed = [(each.name, each.seconds) for each in kernels] or _own_times([s for s in slices if s.category == "cpu_op"])
    seconds, calls = collections.defaultdict[str, float](float), collections.Counter(name for name, _ in timed)
    for name, spent in timed:
        seconds[name] += spent
    parts = {
        part: _covered([each for each in slices if each.name.startswith(start) and not each.category.startswith("gpu")])
        for start, part in _PARTS.items()
    }
    steps, longest = profile.steps, sorted(seconds, key=lambda name: -seconds[name])[:_MOST_LISTED]
    return {
        "rank": profile.rank,
        "world_size": profile.world_size,
        "device": profile.device,
        "first_step": profile.first_step,
        "steps": steps,
        "step_seconds": sum(profile.seconds.values()) / steps,
        "phase_seconds": {phase: spent / steps for phase, spent in profile.seconds.items()},
        "compute_seconds": {part: spent / steps for part, spent in parts.items()},
        "gpu_busy_seconds": _covered(kernels) / steps if kernels else None,
        "operators": [{"name": n, "seconds": seconds[n] / steps, "calls": calls[n] / steps} for n in longest],
    }


def _own_times(slices: list[Slice]) -> list[tuple[str, float]]:
    """Each slice's time without that of the slices inside it."""
    own, stacks = [each.seconds for each in slices], collections.defaultdict[object, list[int]](list)
    for number, each in enumerate(slices):
        stack = stacks[each.thread]
        while stack and slices[stack[-1]].start + slices[stack[-1]].seconds < each.start + each.seconds / 2:
            stack.pop()
        if stack:
            own[stack[-1]] -= each.seconds
        stack.append(number)
    return [(each.name, seconds) for each, seconds in zip(slices, own, strict=True)]


def _covered(slices: list[Slice]) -> float:
    """The time in which any of them is under way."""
    total, end = 0.0, float("-inf")
    for each in slices:
        total += max(0.0, each.start + each.seconds - max(each.start, end))
        end = max(end, each.start + each.seconds)
    return total
