"""A third node joins two that train with 1 GiB of state: how long they stall, vs. a plain broadcast of as many bytes.

The model is that of `recovery`. The **stall** is the most by which a gap between two steps exceeds an ordinary step of
as many nodes, from the newcomer's start to the second step on three nodes. An ordinary step is the median of 5. The
newcomer shares the machine's cores with the others, so what its start takes from them counts too. The broadcast is
gloo's, of one tensor among three processes that are connected and have their memory already. There are 2 turns, in
shuffled order.
"""

import os
import time
import uuid

import torch
import torch.distributed as dist

from benchmarks._heavy_family import STATE_BYTES
from benchmarks._jobs import HEAVY_TOY, NODES, TimedJob, step_seconds
from benchmarks._turns import comparison, take_turns

TURNS, STEPS = 2, 5


def longest_stall(steps, ordinary):
    """`ordinary` has the seconds of a step by the number of nodes."""
    stalls, highest = [], steps[0]
    for step in steps[1:]:
        # A step that is trained again is no progress, so it ends no gap.
        if step.number > highest.number:
            stalls.append(step.end - highest.end - ordinary[step.size])
            highest = step
    return max(stalls)


def _time_a_join(folder):
    with TimedJob(folder, family=HEAVY_TOY) as job:
        job.add_nodes(NODES - 1)
        before = job.next_steps(STEPS + 2, NODES - 1)[1:]
        job.add_node()
        after = job.next_steps(STEPS + 2, NODES)[1:]
        between = job.steps[job.steps.index(before[-1]) : job.steps.index(after[0]) + 1]
        return longest_stall(between, {NODES - 1: step_seconds(before), NODES: step_seconds(after)})


def _broadcast(rank, meeting, seconds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=NODES)
    state = torch.ones(STATE_BYTES, dtype=torch.uint8)
    dist.barrier()
    begun = time.monotonic()
    dist.broadcast(state, 0)
    dist.barrier()
    if rank == 0:
        seconds.put(time.monotonic() - begun)
    dist.destroy_process_group()


def _time_a_broadcast(folder):
    seconds = torch.multiprocessing.get_context("spawn").SimpleQueue()
    torch.multiprocessing.spawn(_broadcast, (folder / uuid.uuid4().hex, seconds), NODES)
    return seconds.get()


def measure(folder):
    seconds = take_turns({"join": lambda: _time_a_join(folder), "broadcast": lambda: _time_a_broadcast(folder)}, TURNS)
    yield comparison("Stall, vs. a broadcast", seconds["join"], seconds["broadcast"])
