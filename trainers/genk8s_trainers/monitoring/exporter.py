"""A node's /metrics. It lives in the launcher, so it stays up while workers restart."""

import dataclasses
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from wsgiref.simple_server import WSGIServer

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from genk8s_trainers.family.run_spec import RunSpec
from genk8s_trainers.hardware.records import Defect
from genk8s_trainers.monitoring.metrics import AGES, PER_RANK, RUN_WIDE, Ages, Metric, Reading
from genk8s_trainers.monitoring.status import WorkerStatus

log = logging.getLogger(__name__)

_SCRAPE_WAIT_SECONDS = 65.0


class Exporter(Collector):
    """Every node reports the run-wide series, so queries take their `max` over pods."""

    def __init__(self, spec: RunSpec, name: str | None) -> None:
        self.evictions: list[str] = []
        """The defect of each node that the job has put aside."""
        self._port = spec.config.metrics.port
        self._labels = {"run": name or spec.open_run().name, "family": spec.family.name}
        self._ranks: dict[int, WorkerStatus] = {}
        self._run_wide: WorkerStatus | None = None
        self._ages = Ages()
        self._is_script, self._of_script = spec.is_script, dict[str, Reading]()
        self._scraped = threading.Event()
        self._server: WSGIServer | None = None

    def serve(self, host: str) -> None:
        if self._port is None:
            return
        registry = prometheus_client.CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = prometheus_client.start_http_server(self._port, host, registry)
        except OSError as error:
            log.warning("No metrics: port %d: %s. Choose another with metrics.port=N.", self._port, error.strerror)
        else:
            log.info("Metrics are at http://localhost:%d/metrics", self._server.server_port)

    def close(self) -> None:
        """Free the port for this process's next run."""
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def update(self, status: WorkerStatus, idle_seconds: float) -> None:
        self._ranks = self._ranks | {status.rank: status}
        if status.rank == min(self._ranks):
            self._run_wide = dataclasses.replace(status, evictions={d: self.evictions.count(d) for d in Defect})
        # A restart that never reaches a step is no progress.
        if status.has_stepped:
            self._ages.progress = max(self._ages.progress, time.time() - idle_seconds)
        self._ages.checkpoint = max(self._ages.checkpoint, status.checkpoint["time"] or 0.0)

    def update_script(self, readings: Mapping[str, Reading]) -> None:
        """By name, the run-wide metrics that the launcher knows without a worker's help."""
        self._of_script = dict(readings)

    def forget_ranks(self) -> None:
        """The next group may number its ranks anew."""
        self._ranks = {}

    def forget_run(self) -> None:
        """Drop the run-wide series. A spare node's values would be out of date."""
        self._run_wide, self._ages, self._of_script = None, Ages(), {}

    def await_scrape(self) -> None:
        """If anything scrapes this node, let it see the last values before the node exits."""
        if self._scraped.is_set():
            self._scraped.clear()
            if self._scraped.wait(_SCRAPE_WAIT_SECONDS):
                # The answer is still being sent.
                time.sleep(0.5)

    def collect(self) -> Iterator[prometheus_client.Metric]:
        self._scraped.set()
        if self._is_script:
            # A script promises neither steps nor saves, so it has no ages, from which alerts would infer a stall.
            known = self._of_script
            yield from (self._series(each, [({}, known[each.name])]) for each in RUN_WIDE if each.name in known)
            return
        for metric in PER_RANK:
            yield self._series(metric, [({"rank": str(rank)}, metric.read(s)) for rank, s in self._ranks.items()])
        for metric in RUN_WIDE:
            yield self._series(metric, [({}, metric.read(self._run_wide))] if self._run_wide else [])
        for name, meaning in AGES.items():
            ages = GaugeMetricFamily(f"genk8s_{name}_age_seconds", meaning)
            ages.add_sample(ages.name, self._labels, time.time() - getattr(self._ages, name))
            yield ages

    def _series(self, metric: Metric, sources: list[tuple[dict[str, str], Reading]]) -> prometheus_client.Metric:
        name = f"genk8s_{metric.name}"
        series = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, metric.meaning)
        for labels, reading in sources:
            if isinstance(reading, int | float):
                series.add_sample(name, self._labels | labels, reading)
            elif reading and metric.label:
                for key, value in reading.items():
                    series.add_sample(name, self._labels | labels | {metric.label: key}, value)
        return series
