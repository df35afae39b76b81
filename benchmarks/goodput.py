"""Goodput when one of three nodes is killed every minute and replaced at once, vs. torchft and torchrun.

The toy, the settings and the kills are those of `recovery`. The three jobs mostly sleep, so they run at the same time,
for 3 minutes. Their kills are 15 s apart, in shuffled order.

**Goodput** is the samples that a job trained for good, divided by what its live nodes would have trained at its own
undisturbed pace, which is taken from 25 steps before the first kill. A step that is trained twice counts once. A node
is live until it is killed, and its replacement from one ordinary step before the end of its first. So two nodes that
work without a pause score 100%, as in `genk8s inspect`. The rows **by the clock** count three nodes all the time, so
they include the replacement's start. A sample is **dropped** if its step was made without it. The ratio is that of the
time for a sample, from this one run.
"""

import contextlib
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks._jobs import CONTENDERS, GLOBAL_BATCH, NODES
from benchmarks._turns import ratio, shuffled

KILLS, PERIOD_SECONDS, STAGGER_SECONDS, STEPS = 3, 60, 15, 25


@dataclasses.dataclass
class Score:
    of_live_nodes: float
    by_the_clock: float
    dropped: int


def score(steps, kills, ordinary, samples_in):
    """`steps` begin and end on all nodes, `kills` are times, and `ordinary` is the seconds of an undisturbed step."""
    first, last = steps[0], steps[-1]
    kept = {step.number: samples_in(step) for step in steps if first.number < step.number <= last.number}
    trained = sum(kept.values())
    useful = trained / GLOBAL_BATCH * ordinary * NODES
    absent = sum(_first_whole_step(steps, killed, ordinary).end - ordinary - killed for killed in kills)
    held = NODES * (last.end - first.end)
    return Score(useful / (held - absent), useful / held, len(kept) * GLOBAL_BATCH - trained)


def _first_whole_step(steps, killed, ordinary):
    # The step under way may just have been finished by the others, but no replacement starts within a step.
    return next(step for step in steps if step.size == NODES and step.end > killed + 2 * ordinary)


def _endure(job, delay):
    calm = job.next_steps(STEPS + 1, NODES)
    begun, kills = calm[-1].end, []
    for number in range(KILLS):
        time.sleep(max(0.0, begun + delay + number * PERIOD_SECONDS - time.monotonic()))
        kills.append(job.kill_during_a_step())
        job.add_node()
    time.sleep(max(0.0, begun + KILLS * PERIOD_SECONDS - time.monotonic()))
    last = job.next_steps(3, NODES)[-1]
    steps = job.steps[job.steps.index(calm[-1]) : job.steps.index(last) + 1]
    return score(steps, kills, (begun - calm[0].end) / STEPS, job.samples_in)


def measure(folder):
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(CONTENDERS)) as threads:
        jobs = {name: stack.enter_context(CONTENDERS[name](folder)) for name in shuffled(CONTENDERS)}
        for job in jobs.values():
            job.add_nodes(NODES)
        for job in jobs.values():
            job.next_steps(3, NODES)
        # The first kill waits until every job has timed its undisturbed steps.
        delays = [2 + place * STAGGER_SECONDS for place in range(len(jobs))]
        scores = dict(zip(jobs, threads.map(_endure, jobs.values(), delays), strict=True))
    ours, peers = scores["genk8s"], {name: scores[name] for name in ("torchft", "torchrun")}
    for name, peer in peers.items():
        cells = (f"{each.of_live_nodes:.1%}, {each.dropped} samples dropped" for each in (ours, peer))
        yield f"Goodput, vs. {name}", *cells, ratio([1 / ours.of_live_nodes], [1 / peer.of_live_nodes])
    for name, peer in peers.items():
        cells = (f"{each.by_the_clock:.1%}" for each in (ours, peer))
        yield f"By the clock, vs. {name}", *cells, ratio([1 / ours.by_the_clock], [1 / peer.by_the_clock])
