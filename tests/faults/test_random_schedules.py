"""Seeded random faults at random moments, so that they also hit start-up, rescues and each other."""

import os
import random
import signal
import time

import pytest

from tests.support.job import causes
from tests.support.proxy import RESET, refusal

FAULTS = ("kill", "terminate", "freeze", "join", "raise", "segfault", "rendezvous")
CI_SEED = 98
"""The first seed whose schedule has every kind of fault. `make test` runs it, and `make chaos` adds the others."""
CHAOS_SEEDS = [seed for seed in range(int(os.environ.get("GENK8S_CHAOS_SEEDS", 6))) if seed != CI_SEED]


@pytest.mark.parametrize("seed", [CI_SEED, *(pytest.param(seed, marks=pytest.mark.chaos) for seed in CHAOS_SEEDS)])
def test_any_schedule_gives_the_same_weights(new_job, out, proxy, seed):
    rng, store_rng = random.Random(seed), random.Random(seed)
    schedule = [rng.choice(("kill", "terminate")), *rng.choices(FAULTS, k=7)]
    assert seed != CI_SEED or set(schedule) == set(FAULTS)
    proxy.rule = lambda _: store_rng.choice([RESET, refusal(503, "SlowDown")]) if store_rng.random() < 0.03 else None
    overrides = ("checkpoint.every_steps=7", "recovery.hang_seconds=6", "recovery.max_failures=10")
    job = new_job(out, *overrides, nodes="1:3")
    nodes = job.add_nodes(3)
    job.wait_until_training(3)

    for fault in schedule:
        print(f"{time.strftime('%H:%M:%S')} {fault} at step {job.step}")
        node = rng.choice(nodes)
        if fault in ("kill", "terminate"):
            getattr(node, fault)()
            nodes.remove(node)
        elif fault == "freeze":
            node.signal_all(signal.SIGSTOP)
            time.sleep(rng.uniform(0, 9))
            node.signal_all(signal.SIGCONT)
        elif fault == "rendezvous":
            job.rendezvous.kill()
            time.sleep(rng.uniform(0, 2))
            job.start_rendezvous()
        elif fault != "join":
            job.fire(f"{fault}-0")
        if fault == "join" or len(nodes) < 2:
            nodes.append(job.add_node())
        time.sleep(rng.choice([0.05, 0.5, 3]) * rng.random())

    for leaving in set(job.nodes) - set(nodes):
        assert leaving.exit_code() in (143, -signal.SIGKILL, -signal.SIGTERM)
    assert len(causes(job.finish(may_redo=True))) > 1
    assert proxy.faults
