"""Which timings make a node slow."""

import functools
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.config.schema import RecoveryConfig, TrainConfig
from genk8s_trainers.engine.sampler import loads_of
from genk8s_trainers.hardware.pace import WINDOW_STEPS, Pace, is_faster_without, slowness_of, timings_by_node

EVEN = functools.partial(loads_of, TrainConfig(global_batch=120, micro_batch=1))


def pace_of(nodes="abc", others=(1.0, 0.0), slow_seconds=0):
    """That of rank 0, whose peers always report these seconds of compute and data."""
    world = types.SimpleNamespace(rank=0, gather=lambda own: [own, *[others] * (len(nodes) - 1)])
    return Pace(world, list(nodes), EVEN, RecoveryConfig(slow_seconds=slow_seconds))


def after(pace, seconds, data=0.0):
    for compute in seconds:
        pace.add(compute, data)
        if pace.is_due:
            pace.review()
    return pace.finding


def test_a_node_is_slow_only_while_it_stays_so():
    pace = pace_of()
    assert after(pace, [3] * WINDOW_STEPS) is None
    found = after(pace, [3] * WINDOW_STEPS)
    assert (found.node, found.is_faster_without, "3.0 times" in found.reason) == ("a", True, True)
    assert after(pace, [1] * WINDOW_STEPS) is None
    assert after(pace, [3] * WINDOW_STEPS) is None


def test_noise_data_stalls_short_spells_and_neighbours_on_one_machine_are_not_slowness():
    assert after(pace_of(), [30, 30, 1] * 100) is None
    assert after(pace_of(), [1.9] * 100) is None
    assert after(pace_of(), [1] * 100, data=30) is None
    assert after(pace_of(slow_seconds=RecoveryConfig().slow_seconds), [3] * 100) is None
    assert after(pace_of(nodes="aaa"), [30] * 100) is None


def test_steps_that_are_profiled_do_not_count():
    with torch.autograd.profiler.profile():
        assert after(pace_of(), [3] * 100) is None
    assert after(pace_of(others=None), [3] * 100) is None


@pytest.mark.parametrize(
    ("nodes", "own", "others", "is_faster"),
    [("ab", 3, (1, 0), True), ("ab", 2.1, (1, 0), False), ("abc", 3, (1, 1), False), ("aaab", 3, (1, 0), False)],
)
def test_a_slow_node_may_still_be_better_than_none(nodes, own, others, is_faster):
    assert after(pace_of(nodes, others), [own] * 100).is_faster_without == is_faster


@given(st.integers(2, 9), st.integers(9, 99), st.integers(1, 9), st.booleans(), st.floats(0, 1))
def test_equal_nodes_are_never_slow_or_dispensable_whatever_their_shares(size, batch, micro_batch, is_exact, overhead):
    train = TrainConfig(global_batch=batch, micro_batch=micro_batch, exact=is_exact)
    train.cut_for(size)
    loads, names = loads_of(train, size), list(map(str, range(size)))
    seconds = [(overhead * load.passes + (1 - overhead) * load.samples, 0) for load in loads]
    nodes = timings_by_node(names, seconds, loads)
    for name in names:
        assert slowness_of(name, nodes) <= 1.001
        assert not is_faster_without(name, nodes, loads_of(train, size - 1))
