"""Every Prometheus metric, with where its value comes from. All have the labels `run` and `family`."""

import dataclasses
import time
from collections.abc import Callable, Mapping

from genk8s_trainers.monitoring.status import WorkerStatus
from genk8s_trainers.runs.goodput import useful_share

Reading = float | Mapping[str, float] | None


@dataclasses.dataclass(frozen=True)
class Metric:
    name: str
    """Without `genk8s_`. One that ends in `_total` is a counter, and the others are gauges."""
    meaning: str
    read: Callable[[WorkerStatus], Reading]
    label: str | None = None
    """Its label, if the reading is a mapping."""


def _of_window(key: str) -> Callable[[WorkerStatus], Reading]:
    return lambda status: status.window[key] if status.window else None


def _scalars(status: WorkerStatus) -> dict[str, float]:
    return dict(status.window["scalars"]) if status.window else {}


def _of_gpu(key: str) -> Callable[[WorkerStatus], Reading]:
    return lambda status: status.gpu.get(key)


def _of_checkpoint(key: str) -> Callable[[WorkerStatus], Reading]:
    return lambda status: status.checkpoint[key]


def _bandwidth(status: WorkerStatus) -> Reading:
    return {status.network["transport"]: status.network["bytes_per_second"]} if status.network else None


PER_RANK = (
    Metric("step", "Steps finished.", lambda status: status.step),
    Metric("step_duration_seconds", "Mean time of a step in the latest log window.", _of_window("step_seconds")),
    Metric("phase_seconds_total", "Step time: data, compute, communication.", _of_window("phase_seconds"), "phase"),
    Metric("flops_per_second", "Counted arithmetic over step time.", lambda status: status.flops_per_second),
    Metric("mfu_ratio", "That rate as a share of the GPU's peak.", _of_gpu("mfu_ratio")),
    Metric("gpu_memory_bytes", "GPU memory that torch holds.", _of_gpu("memory_bytes")),
    Metric("gpu_utilization_ratio", "Share of the time in which a kernel ran.", _of_gpu("utilization_ratio")),
    Metric("gpu_power_watts", "Power that the GPU draws.", _of_gpu("power_watts")),
)
RUN_WIDE = (
    Metric("loss", "Mean loss in the latest log window.", lambda status: _scalars(status).get("loss")),
    Metric(
        "scalar",
        "The family's own scalars.",
        lambda status: {name: value for name, value in _scalars(status).items() if name != "loss"},
        "name",
    ),
    Metric("learning_rate", "Learning rate of the latest logged step.", lambda status: status.lr),
    Metric("gradient_norm", "Mean global norm before clipping.", _of_window("grad_norm")),
    Metric("samples_total", "Samples trained on in the whole run.", lambda status: status.samples),
    Metric("skipped_updates_total", "Updates that a guard skipped.", lambda status: status.skipped, "reason"),
    Metric("diverged", "1 once the run has stopped because it no longer learns.", lambda s: int(s.has_diverged)),
    Metric(
        "evaluation_failures_total", "Previews and evaluations that failed.", lambda s: s.evaluation_failures, "kind"
    ),
    Metric("planned_steps", "Steps in the whole run.", lambda status: status.total_steps),
    Metric("world_size", "Processes that share a step.", lambda status: status.world_size),
    Metric("restarts_total", "Attempts that ended early.", lambda status: status.restarts, "cause"),
    Metric("evicted_nodes", "Nodes that the job has put aside.", lambda status: status.evictions, "defect"),
    Metric("network_bytes_per_second", "Bus bandwidth of one all-reduce at the start.", _bandwidth, "transport"),
    Metric("slowest_rank", "The rank with the most data wait and compute.", _of_window("slowest_rank")),
    Metric("slowest_rank_ratio", "That rank's time over the median rank's.", _of_window("slowest_ratio")),
    Metric("checkpoint_step", "Step of the newest durable checkpoint.", _of_checkpoint("step")),
    Metric("checkpoint_stall_seconds", "How long training waited for the last save.", _of_checkpoint("stall_seconds")),
    Metric("checkpoint_duration_seconds", "From snapshot to commit.", _of_checkpoint("duration_seconds")),
    Metric("checkpoint_size_bytes", "Size of the newest checkpoint.", _of_checkpoint("size_bytes")),
    Metric("checkpoint_failures_total", "Saves that failed in the whole run.", _of_checkpoint("failures")),
    Metric("device_seconds_total", "The run's device time by use.", lambda status: status.device_seconds, "part"),
    Metric("goodput_ratio", "Share of the device time in useful steps.", lambda s: useful_share(s.device_seconds)),
)


@dataclasses.dataclass
class Ages:
    """Wall times, from which ages keep growing while no worker runs."""

    progress: float = dataclasses.field(default_factory=time.time)
    checkpoint: float = dataclasses.field(default_factory=time.time)


AGES = {
    "progress": "Time since the last step or sign of progress.",
    "checkpoint": "Time since the newest checkpoint was stored, or since this node began if that is later.",
}
"""The meaning of each `genk8s_<name>_age_seconds`."""
