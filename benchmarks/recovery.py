"""Losing one of three nodes: the time until the other two finish a step, vs. torchrun, and the steps that are lost.

Both run the same worker, on a toy model at 0.2 s a step. There are 2 turns, in shuffled order. Under genk8s, with its
default settings, the killed node is that of rank 0. Under torchrun it is never the node that hosts its TCPStore,
whose loss would end the job. torchrun is tuned with `last_call_timeout=5`, `keep_alive_interval=3` and
`keep_alive_max_attempt=3`. It also gets the restarts and `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1` that it needs to
recover at all. A pre-emption is a SIGTERM to the node of rank 0.
"""

import contextlib
import functools
import io
import os
import signal
import time
import uuid

import psutil

from benchmarks._turns import comparison, take_turns
from tests.support.job import RECIPE, Job
from tests.support.programs import free_port, program, wait_for
from tests.support.training import TOY

TURNS = 2
# With shorter timings torchrun takes busy nodes for dead, and its groups keep breaking up.
TORCHRUN_TIMINGS = "last_call_timeout=5,keep_alive_interval=3,keep_alive_max_attempt=3"


@contextlib.contextmanager
def _job(folder, nodes):
    name = uuid.uuid4().hex
    job = Job(folder / name, folder / f"{name}-run", nodes=nodes)
    try:
        yield job
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            job.close()


def _steps_at_size(nodes, size):
    parts = (part for node in nodes for part in node.output.split("Rank 0 of ")[1:])
    return sum(part.count("  loss ") for part in parts if part.startswith(f"{size} "))


def _kill_node(node):
    """torchrun's workers have sessions of their own, and a dead node takes them along."""
    root = psutil.Process(node.popen.pid)
    for process in [root, *root.children(recursive=True)]:
        process.send_signal(signal.SIGKILL)


def _seconds_to_next_step(nodes, victim):
    wait_for(lambda: _steps_at_size(nodes, 3) >= 5, "training", 300)
    before, begun = _steps_at_size(nodes, 2), time.perf_counter()
    _kill_node(victim)
    wait_for(lambda: _steps_at_size(nodes, 2) > before, "the next step", 300, pause=0.02)
    return time.perf_counter() - begun


def _under_genk8s(folder):
    with _job(folder, "2:3") as job:
        nodes = job.add_nodes(3)
        return _seconds_to_next_step(nodes, job.wait_until_training(3).leader)


def _under_torchrun(folder):
    command = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1", program("torchrun"), "--nnodes=2:3", "--nproc-per-node=1"]
    command += ["--max-restarts=10", "--rdzv-id=peer", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    with _job(folder, "1") as job:
        worker = ["-m", "genk8s_trainers", TOY, "--out", job.out, *RECIPE]
        options = [f"--rdzv-conf=is_host={number == 0},{TORCHRUN_TIMINGS}" for number in range(3)]
        nodes = [job.start(*command, option, *worker) for option in options]
        try:
            return _seconds_to_next_step(nodes, nodes[-1])
        finally:
            for node in nodes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    _kill_node(node)


def _steps_lost_to_preemption(folder):
    with _job(folder, "2:3") as job:
        job.add_nodes(3)
        job.wait_until_training(3).leader.terminate()
        job.wait_until_training(2)
        *_, before, after = job.logged().values()
    return before.steps[-1] + 1 - after.steps[0]


def measure(folder):
    os.environ["OMP_NUM_THREADS"] = "1"
    contenders = {"genk8s": _under_genk8s, "torchrun": _under_torchrun}
    seconds = take_turns({name: functools.partial(recover, folder) for name, recover in contenders.items()}, TURNS)
    yield comparison("SIGKILL to the next step", seconds["genk8s"], seconds["torchrun"])
    yield "Steps lost to a pre-emption", _steps_lost_to_preemption(folder), "not measured", ""
