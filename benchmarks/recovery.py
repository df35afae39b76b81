"""Losing one of three nodes: the time that is lost, vs. torchft and torchrun, and the steps that are lost.

All train the same toy model, which sleeps for 0.2 s a step on three nodes. A node is killed 0.1 s into a step. The
**time lost** runs from the SIGKILL to the end of the first new step on two nodes, less the median of the next 5 steps.
So it includes what the survivors still spend on the broken step. There are 2 turns, in shuffled order.

genk8s has its default settings, and loses the node of rank 0. So does torchft 0.2.0, which has one replica a node and
forms its quorum during the forward pass. It is tuned with a heartbeat every 20 ms, heartbeat and join timeouts of
200 ms, a quorum tick of 10 ms, and 1 s for a collective. It goes on without the lost node's samples, while the others
share them out. torchrun runs genk8s's worker, and never loses the node that hosts its TCPStore, which would end the
job. It is tuned with `last_call_timeout=5`, `keep_alive_interval=3` and `keep_alive_max_attempt=3`. It also gets the
restarts and `TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1` that it needs to recover at all.

Two rows compare genk8s with itself. The 1 GiB of state is 256 MiB of parameters, their two moments and their average.
They are reduced in every step, but the loss does not use them. The compiled toy has micro-batches of the same shape on
two nodes as on three. A pre-emption is a SIGTERM to the node of rank 0.
"""

import functools

from benchmarks._jobs import CONTENDERS, HEAVY_TOY, NODES, TimedJob, step_seconds
from benchmarks._turns import comparison, take_turns

TURNS, STEPS = 2, 5
_VARIANTS = {
    "With 1 GiB of state": functools.partial(TimedJob, family=HEAVY_TOY),
    "Compiled": lambda folder: TimedJob(folder, "train.compile=true"),
}


def _around(steps, moment):
    """The last step of the whole group, and those of the survivors. The loss of a node came at `moment`."""
    after = [step for step in steps if step.end > moment and step.size < NODES]
    return steps[steps.index(after[0]) - 1], after


def seconds_lost(steps, killed):
    last, after = _around(steps, killed)
    new = [step for step in after if step.number > last.number]
    return new[0].end - killed - step_seconds(new[: STEPS + 1])


def _time_a_kill(make_job, folder):
    with make_job(folder) as job:
        job.add_nodes(NODES)
        job.next_steps(STEPS, NODES)
        killed = job.kill_during_a_step()
        # A job that goes back to a checkpoint has not recovered until it has caught up.
        highest = max(step.number for step in job.steps)
        job.next_steps(1, NODES - 1)
        while job.next_steps(1, NODES - 1)[0].number <= highest + STEPS + 1:
            pass
        return seconds_lost(job.steps, killed)


def _steps_lost_to_preemption(folder):
    with TimedJob(folder) as job:
        job.add_nodes(NODES)
        moment = job.next_steps(STEPS, NODES)[-1].end
        job.victim().popen.terminate()
        job.next_steps(1, NODES - 1)
        last, after = _around(job.steps, moment)
        return last.number + 1 - after[0].number


def measure(folder):
    jobs = CONTENDERS | _VARIANTS
    seconds = take_turns({name: functools.partial(_time_a_kill, job, folder) for name, job in jobs.items()}, TURNS)
    for peer in ("torchft", "torchrun"):
        yield comparison(f"Time lost to a SIGKILL, vs. {peer}", seconds["genk8s"], seconds[peer])
    for variant in _VARIANTS:
        yield comparison(f"{variant}, vs. the plain toy", seconds[variant], seconds["genk8s"])
    yield "Steps lost to a pre-emption", _steps_lost_to_preemption(folder), "not measured", ""
