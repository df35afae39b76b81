"""Three nodes train a toy model at 0.2 s a step, one is killed or pre-empted, and two go on.

Under genk8s the victim is the node of rank 0. torchrun has its default timings and the same worker, and its victim is
not the node that hosts its store.
"""

import contextlib
import io
import os
import signal
import time

import psutil

from tests.support.job import RECIPE, Job
from tests.support.programs import free_port, program, wait_for
from tests.support.training import TOY


@contextlib.contextmanager
def _job(folder, name, nodes):
    job = Job(folder / name, folder / f"{name}-run", nodes=nodes)
    try:
        yield job
    finally:
        with contextlib.redirect_stdout(io.StringIO()):
            job.close()


def _steps_at_size(nodes, size):
    parts = (part for node in nodes for part in node.output.split("Rank 0 of ")[1:])
    return sum(part.count("  loss ") for part in parts if part.startswith(f"{size} "))


def _seconds_to_next_step(nodes, victim):
    wait_for(lambda: _steps_at_size(nodes, 3) >= 5, "training", 300)
    # torchrun's workers have sessions of their own, and a dead node takes them along.
    processes = [root := psutil.Process(victim.popen.pid), *root.children(recursive=True)]
    before, begun = _steps_at_size(nodes, 2), time.perf_counter()
    for process in processes:
        process.send_signal(signal.SIGKILL)
    wait_for(lambda: _steps_at_size(nodes, 2) > before, "the next step", 300, pause=0.02)
    return time.perf_counter() - begun


def _under_torchrun(job):
    """Default timings. It gets the restarts and the unshared store without which it would not recover at all."""
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [program("torchrun"), "--nnodes=2:3", "--nproc-per-node=1", "--max-restarts=10", "--rdzv-id=peer"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--local-addr=127.0.0.1"]
    worker = ["-m", "genk8s_trainers", TOY, "--out", job.out, *RECIPE]
    nodes = [job.start(*command, f"--rdzv-conf=is_host={number == 0}", *worker) for number in range(3)]
    try:
        return _seconds_to_next_step(nodes, nodes[-1])
    finally:
        for node in nodes[:-1]:
            for child in psutil.Process(node.popen.pid).children(recursive=True):
                child.kill()


def measure(folder):
    os.environ["OMP_NUM_THREADS"] = "1"
    with _job(folder, "kill", "2:3") as job:
        nodes = job.add_nodes(3)
        ours = _seconds_to_next_step(nodes, job.wait_until_training(3).leader)
    with _job(folder, "torchrun", "1") as job:
        stock = _under_torchrun(job)
    yield "SIGKILL to the next step, genk8s", f"{ours:.1f} s"
    yield "SIGKILL to the next step, torchrun", f"{stock:.1f} s (genk8s {ours / stock:.2f}x)"

    with _job(folder, "preempt", "2:3") as job:
        job.add_nodes(3)
        job.wait_until_training(3).leader.terminate()
        job.wait_until_training(2)
        *_, before, after = job.logged().values()
    yield "Steps lost to a pre-emption", before.steps[-1] + 1 - after.steps[0]
