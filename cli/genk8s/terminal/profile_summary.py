"""A profile as text."""

from collections.abc import Mapping
from typing import Any

from genk8s.terminal.run_summary import printable

_PHASES = {
    "data": "waiting for data",
    "compute": "computing",
    "communication": "waiting for other ranks",
    "checkpoint": "saving, and other work between steps",
}
_PARTS = {"backward": "backward pass", "optimizer": "optimiser"}
_LONGEST_NAME = 80


def describe_profile(summary: Mapping[str, Any]) -> str:
    total, first = summary["step_seconds"], summary["first_step"]

    def row(name: str, seconds: float) -> str:
        return f"{1000 * seconds:10.1f} ms {seconds / total:5.0%}  {name}"

    lines = [
        f"Steps {first} to {first + summary['steps'] - 1} of rank {summary['rank']} of {summary['world_size']}, "
        f"on {summary['device']}. With the profiler on, a step took {1000 * total:.1f} ms:"
    ]
    for phase, name in _PHASES.items():
        lines.append(row(name, summary["phase_seconds"][phase]))
        if phase == "compute":
            lines += [row(f"  of which {_PARTS[part]}", spent) for part, spent in summary["compute_seconds"].items()]
    if (busy := summary["gpu_busy_seconds"]) is not None:
        lines += [f"Those are the host's times. The GPU was busy for {busy / total:.0%} of the step.", "Kernels:"]
    else:
        if summary["device"] == "cuda":
            lines.append("The trace has no kernels, so the pod may lack access to NVIDIA's CUPTI.")
        lines.append("Operators, each without those that it calls:")
    for each in summary["operators"]:
        lines.append(row(f"{each['name'][:_LONGEST_NAME]} ({round(each['calls'], 1):g}x)", each["seconds"]))
    lines.append(f"Open {summary['file'] or summary['trace']} at https://ui.perfetto.dev")
    return printable("\n".join(lines))
