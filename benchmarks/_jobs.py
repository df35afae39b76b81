"""The same elastic job under genk8s, torchrun and torchft, with the time at which each of its steps ended."""

import collections
import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
import uuid

import psutil

from tests.support.job import Job
from tests.support.programs import ROOT, program, wait_for
from tests.support.toy import MICRO_BATCH_SECONDS, SWITCHES_VARIABLE
from tests.support.training import TOY

NODES, MICRO_BATCH = 3, 4
# Six micro-batches are shared evenly by three nodes and by two, so no node idles at either size.
GLOBAL_BATCH = 6 * MICRO_BATCH
RECIPE = (f"train.global_batch={GLOBAL_BATCH}", f"train.micro_batch={MICRO_BATCH}", "train.steps=100000")
HEAVY_TOY = f"{ROOT}/benchmarks/_heavy_family.py:FAMILY"

# With shorter timings torchrun takes busy nodes for dead, and its groups keep breaking up.
_TORCHRUN_TIMINGS = "last_call_timeout=5,keep_alive_interval=3,keep_alive_max_attempt=3"
_PATIENCE_SECONDS = 150


@dataclasses.dataclass(frozen=True)
class Step:
    number: int
    size: int
    """How many nodes trained it."""
    end: float
    """On the monotonic clock."""


def step_seconds(steps):
    """The median gap between these steps."""
    return statistics.median(after.end - before.end for before, after in itertools.pairwise(steps))


class Node:
    """A program whose lines are timed as they arrive, because the logs' own times are whole seconds."""

    def __init__(self, command, environment, steps):
        self.rank, self.last_lines = None, collections.deque(maxlen=30)
        self.popen = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=ROOT, env=environment, errors="replace"
        )
        threading.Thread(target=self._read, args=(steps,), daemon=True).start()

    def _read(self, steps):
        size = None
        with self.popen.stdout as lines:
            for line in lines:
                if step := re.search(r"\bstep (\d+)/\d+  loss", line):
                    steps.append(Step(int(step[1]), size, time.monotonic()))
                    continue
                self.last_lines.append(line)
                if place := re.search(r"\bRank (\d+) of (\d+) trains on ", line):
                    self.rank, size = int(place[1]), int(place[2])

    @property
    def is_running(self):
        return self.popen.poll() is None

    def kill(self, at=0.0):
        """Kill all its processes, some of which have sessions of their own. Returns the time of the first signal."""
        root = psutil.Process(self.popen.pid)
        processes = [root, *root.children(recursive=True)]
        time.sleep(max(0.0, at - time.monotonic()))
        killed = time.monotonic()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.popen.wait()
        return killed


class TimedJob(Job):
    """A context manager. It runs under genk8s, and its subclasses under the peers."""

    def __init__(self, folder, *overrides, family=TOY, nodes=f"{NODES - 1}:{NODES}"):
        self.steps, self._started, self._home = [], [], folder / uuid.uuid4().hex
        super().__init__(self._home, self._home / "run", *overrides, nodes=nodes, recipe=RECIPE, family=family)

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        for number, node in enumerate(self._started):
            if node.is_running:
                node.kill()
            if kind:
                print(f"--- process {number}\n", *list(node.last_lines), sep="", file=sys.stderr)
        # The checkpoints of a few turns would otherwise add up to many GiB.
        shutil.rmtree(self._home, ignore_errors=True)

    def start(self, *command):
        own = {SWITCHES_VARIABLE: str(self._home), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        self._started.append(Node(command, os.environ | own, self.steps))
        return self._started[-1]

    def samples_in(self, step):
        return GLOBAL_BATCH

    def may_lose(self, node):
        return True

    def victim(self):
        """The node of the lowest rank, among those that the job can lose."""
        live = [node for node in self.nodes if node.is_running and node.rank is not None]
        return min(filter(self.may_lose, live), key=lambda node: node.rank)

    def next_steps(self, count, size):
        """Wait for this many more steps in a row by this many nodes, and return them."""
        seen = len(self.steps)

        def found():
            assert any(node.is_running for node in self.nodes), "Every node has ended."
            latest = self.steps[seen:][-count:]
            return len(latest) == count and all(step.size == size for step in latest) and latest

        return wait_for(found, f"{count} steps by {size} nodes", _PATIENCE_SECONDS, pause=0.01)

    def kill_during_a_step(self):
        """Always at the same point, since a survivor may notice only when it next talks. Returns the time."""
        (step,) = self.next_steps(1, NODES)
        return self.victim().kill(at=step.end + MICRO_BATCH_SECONDS)


class TorchrunJob(TimedJob):
    def __init__(self, folder):
        super().__init__(folder, nodes="1")

    def add_node(self):
        command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", program("torchrun"), "--nproc-per-node=1"]
        command += [f"--nnodes={NODES - 1}:{NODES}", "--max-restarts=100", "--local-addr=127.0.0.1"]
        command += ["--rdzv-id=peer", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{self.port}"]
        command += [f"--rdzv-conf=is_host={not self.nodes},{_TORCHRUN_TIMINGS}"]
        self.nodes.append(self.start(*command, "-m", "genk8s_trainers", TOY, "--out", self.out, *RECIPE))

    def may_lose(self, node):
        return node is not self.nodes[0]


class TorchftJob(TimedJob):
    def __init__(self, folder):
        super().__init__(folder, nodes="1")
        self._shards = {}
        self._start_peer("lighthouse")

    def _start_peer(self, role):
        return self.start(sys.executable, "-m", "benchmarks._torchft_peer", f"127.0.0.1:{self.port}", role)

    def add_node(self):
        shard = min(set(range(NODES)) - {shard for node, shard in self._shards.items() if node.is_running})
        self.nodes.append(self._start_peer(str(shard)))
        self._shards[self.nodes[-1]] = shard

    def samples_in(self, step):
        return GLOBAL_BATCH // NODES * step.size


CONTENDERS = {"genk8s": TimedJob, "torchft": TorchftJob, "torchrun": TorchrunJob}
