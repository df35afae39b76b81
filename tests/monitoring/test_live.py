"""A real Prometheus scrapes two live runs, one of which loses a worker."""

import json
import re
import subprocess
import time
import urllib.request

import pytest

from genk8s_trainers.monitoring.metrics import PER_RANK, RUN_WIDE
from tests.support.job import causes
from tests.support.programs import ROOT, free_port, program, wait_for
from tests.support.prometheus import scrape_ports, start_prometheus

# Read as a pattern, the first name would match the second.
HURT, WHOLE = 'a.b "c"|\\d', "a-b"


def queries(dashboard, run=""):
    """Each panel's queries, with the variables filled in as Grafana documents."""
    pattern = re.sub(r"[\\^$*+?.()|\[\]{}/]", r"\\\g<0>", run)
    for panel in json.loads((ROOT / "charts/genk8s/dashboards" / dashboard).read_text())["panels"]:
        for target in panel.get("targets", ()):
            query = target["expr"].replace("$namespace", ".*").replace("$__rate_interval", "20s")
            yield panel["title"], query.replace("${run:regex}", pattern)


def test_every_panel_has_data_and_the_kill_shows_as_recovery(new_job, tmp_path):
    ports, jobs, begun = {HURT: free_port(), WHOLE: free_port()}, {}, time.time()
    for (name, port), procs in zip(ports.items(), (2, 1), strict=True):
        jobs[name] = new_job(
            tmp_path / str(port), f"metrics.port={port}", "checkpoint.every_steps=5", "train.steps=9999"
        )
        jobs[name].add_node("--name", name, procs=procs)

    with start_prometheus(tmp_path, scrape_ports(*ports.values())) as prometheus:

        def shown(title, run, dashboard="run.json"):
            return [
                found for name, query in queries(dashboard, run) if name == title for found in prometheus.query(query)
            ]

        def by(label, title, run):
            return {labels[label]: value for labels, value in shown(title, run)}

        jobs[HURT].wait_until_training(2)
        wait_for(lambda: shown("Processes", HURT), "the first scrape")
        assert by("part", "Device time lost", HURT)["recovery"] == 0
        jobs[HURT].fire("segfault-1")
        killed = time.time()
        jobs[HURT].wait_until_training(2)
        wait_for(lambda: by("cause", "Restarts", HURT)["crash"] == 1, "the restart to show")
        for run in jobs:
            wait_for(lambda run=run: len(shown("Checkpoint time", run)) == 2 and shown("Busiest ranks", run), "saves")

        for dashboard, run in (("runs.json", ""), ("run.json", HURT), ("run.json", WHOLE)):
            empty = {title for title, query in queries(dashboard, run) if not prometheus.query(query)}
            alone = {"All-reduce bandwidth"} if run == WHOLE else set()
            assert empty == ({"MFU", "GPU use", "GPU memory", "GPU power", *alone} if run else set())
        for run in jobs:
            selectors = {
                found
                for _, query in queries("run.json", run)
                for found in re.findall(r"genk8s_\w+(?:\{.*?`.*?`.*?\})?", query)
            }
            assert {labels["run"] for selector in selectors for labels, _ in prometheus.query(selector)} == {run}
        assert [value for run in jobs for _, value in shown("Processes", run)] == [2, 1]
        assert by("part", "Device time lost", HURT)["recovery"] > 0 == by("part", "Device time lost", WHOLE)["recovery"]
        window = f"{int(time.time() - killed) + 1}s"
        assert prometheus.query(f'min_over_time(up{{instance="127.0.0.1:{ports[HURT]}"}}[{window}])')[0][1] == 1

    with urllib.request.urlopen(f"http://127.0.0.1:{ports[HURT]}/metrics") as answer:
        subprocess.run([program("promtool"), "check", "metrics"], input=answer.read(), check=True)
    samples = jobs[HURT].nodes[0].metrics()
    on_cpus = [metric.name for metric in (*PER_RANK, *RUN_WIDE) if not metric.name.startswith(("gpu", "mfu"))]
    assert {f"genk8s_{name}" for name in on_cpus} <= set(samples)
    assert sum(sample.labels.get("rank") == "1" for found in samples.values() for sample in found) <= 10

    jobs[HURT].nodes[0].terminate()
    assert jobs[HURT].nodes[0].exit_code() == 143
    summary = jobs[HURT].summary()
    assert causes(summary) == ["crash", "preempted"]
    # From when the launcher has loaded, to when the last attempt was recorded.
    first = json.loads((tmp_path / str(ports[HURT]) / "attempts/000001/claim.json").read_text())["held_since"]
    assert begun < first < summary["attempts"][0]["started"]
    wall = summary["attempts"][-1]["ended"] - first
    assert sum(summary["goodput"]["seconds"].values()) == pytest.approx(wall, rel=0.02)
