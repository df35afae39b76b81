"""The processor time that all monitoring adds to a step of the demo.

Two whole runs differ by more than 1% from noise alone. So each part is run many times by itself, with real objects,
and weighted by how often the demo runs it. Parts in other processes count in full, as they share the cores.
"""

import json
import os
import statistics
import time

import prometheus_client
import psutil
import torch

from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.meter import Meter
from genk8s_trainers.engine.worker import train_alone
from genk8s_trainers.family import find_family
from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.launcher.link import HEARTBEAT_SECONDS
from genk8s_trainers.monitoring.exporter import Exporter
from genk8s_trainers.monitoring.phase_clock import Clock, Phase
from genk8s_trainers.monitoring.trackers import Trackers
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import PROGRESS_SECONDS
from tests.support.job import Job
from tests.support.programs import wait_for

SCRAPE_SECONDS = 5
IDLE_SECONDS = 20
TRACKED_ROWS = 500


def _each(action, times=300):
    begun = time.process_time()
    for _ in range(times):
        action()
    return (time.process_time() - begun) / times


def _processor_seconds(processes):
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _busy_share(processes):
    before = _processor_seconds(processes)
    time.sleep(IDLE_SECONDS)
    return (_processor_seconds(processes) - before) / IDLE_SECONDS


def _launcher_share(folder):
    """A launcher that hears its worker's beats, updates the metrics, relays lines and stores them."""
    job = Job(folder / "job", folder / "toy", "metrics.port=0", "log.every_steps=5")
    try:
        node = job.add_node()
        job.wait_until_training(1)
        return _busy_share([psutil.Process(node.popen.pid)])
    finally:
        node.kill()


def _tracker_costs(config, run):
    """Both trackers' seconds for a row, and their share of a core between rows."""
    config.track.wandb = config.track.tensorboard = True
    trackers, row = Trackers(config, run), {"loss": 1.0, "lr": 0.1, "grad_norm": 1.0, "step_seconds": 0.1}
    trackers.open(1)
    trackers.scalars(0, row)
    wait_for(lambda: any("wandb-core" in child.name() for child in psutil.Process().children(True)), "W&B")
    time.sleep(5)
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    before = _processor_seconds(processes)
    for step in range(1, TRACKED_ROWS + 1):
        trackers.scalars(step, row)
    time.sleep(5)
    for_a_row, idle = (_processor_seconds(processes) - before) / TRACKED_ROWS, _busy_share(processes)
    trackers.close()
    return for_a_row, idle


def measure(folder):
    family, out = find_family("randar"), str(folder / "demo")
    config = family.resolve("demo", None, ["train.stop_at=150", "preview.every_steps=0"])
    recorder = train_alone(family, config, out).recorder
    step = statistics.median(row["step_seconds"] for row in Run(out).history())
    world, clock, one = World.alone(torch.device("cpu")), Clock(), torch.ones(())
    meter = Meter(world, clock)
    exporter, registry = Exporter(RunSpec(family, config, out), None), prometheus_client.CollectorRegistry()
    exporter.update(recorder.status(), 0)
    registry.register(exporter)

    def log_window():
        for _ in range(config.log.every_steps):
            for phase in (Phase.DATA, Phase.COMPUTE, Phase.COMMUNICATION, Phase.COMPUTE):
                clock.enter(phase)
            meter.add({"loss": one}, one)
            clock.finish_step(is_redone=False)
        recorder.window(meter.read(), 0.1)

    def flush():
        recorder.scores({})
        recorder.store()

    shares = {
        "Timers, means and history": _each(log_window) / config.log.every_steps / step,
        "Status beats": _each(lambda: json.dumps(vars(recorder.status()))) / HEARTBEAT_SECONDS,
        "Storing progress": _each(flush) / PROGRESS_SECONDS,
        f"A scrape every {SCRAPE_SECONDS} s": _each(lambda: prometheus_client.generate_latest(registry))
        / SCRAPE_SECONDS,
    }
    for_a_row, idle = _tracker_costs(config, Run(out))
    shares["W&B and TensorBoard"] = for_a_row / config.log.every_steps / step + idle
    os.environ["OMP_NUM_THREADS"] = "1"
    shares["The whole launcher"] = _launcher_share(folder)
    yield "The demo's step", f"{step * 1000:.0f} ms"
    for part, share in (shares | {"All": sum(shares.values())}).items():
        yield part, f"{share:.2%}"
