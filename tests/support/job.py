"""An elastic job on this machine: a real rendezvous and real launchers, each node a process group of its own."""

import contextlib
import dataclasses
import itertools
import os
import re
import signal
import subprocess
import sys
import time
import urllib.request
import uuid

import psutil
from prometheus_client.parser import text_string_to_metric_families

from genk8s_trainers.runs import Run
from genk8s_trainers.runs.summary import summarize
from tests.support.programs import free_port, wait_for
from tests.support.toy import SWITCHES_VARIABLE
from tests.support.training import TOY, undisturbed_weights

STEPS = 300
RECIPE = ("train.exact=true", f"train.steps={STEPS}")
"""What decides the weights."""


class Process:
    def __init__(self, command, log, environment):
        self._log = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, env=environment, start_new_session=True
            )

    @property
    def output(self):
        return self._log.read_text()

    @property
    def is_running(self):
        return self.popen.poll() is None

    def metrics(self):
        """The samples of its /metrics, by name."""
        with urllib.request.urlopen(re.search(r"http://\S+/metrics", self.output)[0], timeout=30) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        found = {}
        for sample in (sample for family in families for sample in family.samples):
            found.setdefault(sample.name, []).append(sample)
        return found

    def workers(self):
        """Its launcher's workers, the oldest first."""
        children = psutil.Process(self.popen.pid).children()
        return sorted((worker for child in children for worker in child.children()), key=lambda each: each.pid)

    def terminate(self):
        """As the kubelet does: only the first process gets the signal."""
        self.popen.terminate()

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        self.signal_all(signal.SIGKILL)
        self.popen.wait()

    def exit_code(self, seconds=180):
        return self.popen.wait(seconds)


@dataclasses.dataclass
class Logged:
    """A group, as its rank 0 has logged it."""

    size: int
    steps: list
    leader: Process


class Job:
    """It trains slowly until `finish`, so that a test has time to act however busy the machine is."""

    def __init__(self, folder, out, *overrides, nodes="1", recipe=RECIPE, family=TOY):
        folder.mkdir()
        self.out, self.nodes, self.id = str(out), [], uuid.uuid4().hex
        self._folder, self._recipe, self._range, self._family = folder, recipe, nodes, family
        self._overrides = [*recipe, *overrides]
        self.port, self._processes, self._seen = free_port(), [], 0
        self._began = time.strftime("%H:%M:%S")
        self.switch("slow").touch()
        self.rendezvous = self.start_rendezvous() if nodes != "1" else None

    def switch(self, name):
        return self._folder / name

    def start(self, *command, **variables):
        environment = os.environ | {SWITCHES_VARIABLE: str(self._folder)} | variables
        self._processes.append(Process(command, self._folder / f"{len(self._processes)}.log", environment))
        return self._processes[-1]

    def start_rendezvous(self):
        options = ["--host", "127.0.0.1", "--port", str(self.port), "--out", self.out, "--job-id", self.id]
        self.rendezvous = self.start(sys.executable, "-m", "genk8s_trainers.rendezvous", *options)
        return self.rendezvous

    def add_node(self, *options, procs=1, machine=None):
        command = [sys.executable, "-m", "genk8s_trainers.launcher", self._family, "--out", self.out]
        command += ["--job-id", self.id, "--nodes", self._range, "--procs", str(procs), "--address", "127.0.0.1"]
        command += ["--rendezvous", f"127.0.0.1:{self.port}", *self._overrides, *options]
        self.nodes.append(self.start(*command, **({"GENK8S_NODE": machine} if machine else {})))
        return self.nodes[-1]

    def add_nodes(self, count):
        return [self.add_node() for _ in range(count)]

    def logged(self):
        """The groups that have logged a step, numbered in their order. One in place trains before it is claimed."""
        groups = []
        for process in self._processes:
            _, *parts = re.split(r"(\S+) Rank 0 of (\d+) trains on \S+ from step (\d+)", process.output)
            for clock, size, first, lines in zip(*[iter(parts)] * 4, strict=True):
                if steps := [int(step) for step in re.findall(r" step (\d+)/\d+  loss", lines)]:
                    groups.append(((clock < self._began, clock, int(first)), Logged(int(size), steps, process)))
        return dict(enumerate((group for _, group in sorted(groups, key=lambda each: each[0])), 1))

    def wait_until_training(self, size):
        """Wait for steps of a new group with this many ranks."""

        def found():
            number, latest = max(self.logged().items(), default=(0, None))
            return number > self._seen and latest.size == size and len(latest.steps) >= 2 and (number, latest)

        self._seen, latest = wait_for(found, f"a new group of {size}")
        return latest

    @property
    def step(self):
        return max((attempt.steps[-1] for attempt in self.logged().values()), default=0)

    def wait_for_steps(self, count):
        wanted = self.step + count
        wait_for(lambda: self.step >= wanted, f"step {wanted}")

    def wait_for_output(self, text):
        wait_for(lambda: any(text in process.output for process in self._processes), repr(text))

    def node_of_rank(self, rank):
        """In the latest group that each node has announced."""
        ranks = {node: re.findall(r"Rank (\d+) of \d+ trains", node.output) for node in self.nodes if node.is_running}
        return next(node for node, announced in ranks.items() if announced[-1:] == [str(rank)])

    def fire(self, switch):
        self.switch(switch).touch()
        wait_for(lambda: not self.switch(switch).exists(), f"{switch} to fire")

    def summary(self):
        return summarize(Run(self.out))

    def finish(self, *, may_redo=False, weights=None):
        """Let the run end, check that it has an undisturbed run's `weights`, and return its summary."""
        running = [process for process in self._processes if process.is_running]
        self.switch("slow").unlink()
        assert [process.exit_code() for process in running] == [0] * len(running)
        summary = self.summary()
        assert summary["state"] == "finished"
        assert summary["weights_sha256"] == (weights or undisturbed_weights(*self._recipe))
        if not may_redo:
            steps = [step for attempt in self.logged().values() for step in attempt.steps]
            assert all(before < after for before, after in itertools.pairwise(steps)), "a step was trained twice"
            assert summary["goodput"]["seconds"]["redone"] == 0
        return summary

    def close(self):
        for number, process in enumerate(self._processes):
            process.kill()
            lines = [line for line in process.output.splitlines() if "  loss " not in line]
            print(f"--- process {number}", *lines[-60:], sep="\n")


def causes(summary):
    return [attempt["cause"] for attempt in summary["attempts"]]
