"""The order in which shuffled data are streamed."""

import dataclasses

import numpy as np
import pytest
import xxhash
from hypothesis import assume, given
from hypothesis import strategies as st

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.block_order import in_blocks
from genk8s_trainers.engine.sampler import MicroBatch, micro_batches_of, origin_after, rounds_ahead, sample_indices
from genk8s_trainers.runs.manifest import DataOrigin

ORIGINS = st.builds(
    DataOrigin,
    st.integers(1, 48),
    st.integers(48, 700),
    block=st.integers(1, 40),
    lanes=st.integers(1, 8),
    window=st.integers(1, 4),
)
IMAGENET = 1_281_167


def samples_of(origin, steps, parts=None, seed=0):
    train, parts = TrainConfig(global_batch=origin.batch, seed=seed), parts or [MicroBatch(0, origin.batch)]
    found = [sample_indices(train, origin.set_size, step, part, origin) for step in steps for part in parts]
    return np.concatenate(found).tolist()


@given(ORIGINS, st.integers(0, 3))
def test_an_epoch_is_a_permutation_that_lacks_less_than_a_batch(origin, epoch):
    steps = origin.set_size // origin.batch
    seen = samples_of(origin, range(epoch * steps, (epoch + 1) * steps))
    assert len(set(seen)) == len(seen) == steps * origin.batch
    assert set(seen) <= set(range(origin.set_size))


@given(ORIGINS, st.integers(1, 8), st.integers(1, 8), st.integers(0, 50))
def test_a_step_is_the_same_at_any_size_and_each_rank_has_planned_its_blocks(origin, ranks, micro, step):
    assume(ranks <= origin.batch)
    train, steps = TrainConfig(global_batch=origin.batch, micro_batch=micro), range(step, step + 5)
    shares = [micro_batches_of(train, rank, ranks) for rank in range(ranks)]
    assert samples_of(origin, steps, [part for parts in shares for part in parts]) == samples_of(origin, steps)
    for parts in shares:
        rounds = list(rounds_ahead(0, origin.set_size, steps, parts, origin))
        for step in steps:
            firsts = [steps.start, *(last for last, _ in rounds)]
            in_use = [blocks for first, (last, blocks) in zip(firsts, rounds, strict=False) if first <= step <= last]
            assert {sample // origin.block for sample in samples_of(origin, [step], parts)} <= set().union(*in_use)


@given(ORIGINS, st.integers(1, 48), st.integers(1, 10))
def test_a_new_batch_size_goes_on_with_the_same_epoch(origin, batch, step):
    assume(step < origin.set_size // origin.batch)
    later = origin_after(origin, step, TrainConfig(global_batch=batch), origin.set_size)
    seen = samples_of(origin, range(step))
    if steps := (origin.set_size - len(seen)) // batch:
        seen += samples_of(later, range(step, step + steps))
    assert sorted(seen) == sorted(samples_of(dataclasses.replace(origin, batch=1), range(len(seen))))


def test_no_sample_is_always_dropped_and_each_epoch_and_seed_has_its_own_order():
    origin = DataOrigin(16, 8 * 10 * 4 + 3, block=10, lanes=4, window=2)
    epochs = [samples_of(origin, range(20 * epoch, 20 * epoch + 20), seed=seed) for epoch in (0, 1) for seed in (0, 1)]
    assert set().union(*epochs) == set(range(origin.set_size))
    assert len({tuple(epoch[:16]) for epoch in epochs}) == 4


@pytest.mark.parametrize("nodes", [2, 3, 8, 12])
def test_nodes_share_out_the_blocks_of_imagenet(nodes):
    train = TrainConfig(global_batch=1024)
    origin = in_blocks(DataOrigin(1024, IMAGENET), IMAGENET, IMAGENET * 110_000)
    shares = [micro_batches_of(train, node, nodes) for node in range(nodes)]
    plans = (rounds_ahead(0, IMAGENET, range(IMAGENET // 1024), parts, origin) for parts in shares)
    fetched = sum(len({block for _, blocks in plan for block in blocks}) for plan in plans)
    assert IMAGENET <= fetched * origin.block <= 1.2 * IMAGENET


@given(st.integers(8192, 10**9), st.integers(1, 10**7), st.integers(1, 4096))
def test_a_round_is_a_small_part_of_any_set(samples, sample_bytes, batch):
    origin = in_blocks(DataOrigin(batch, samples), samples, samples * sample_bytes)
    in_round = origin.block * origin.lanes * origin.window
    assert 0 < in_round <= min(samples / 25, 4 * 2**30 / sample_bytes)
    assert batch % origin.lanes == 0


def test_small_sets_and_those_of_few_items_are_shuffled_whole():
    assert in_blocks(DataOrigin(64, 4000), 4000, 10**9).block == 0
    assert in_blocks(DataOrigin(64, 400_000), 10_000, 10**10).block == 0


def test_the_orders_never_change():
    """Runs depend on these. The first is that of runs without blocks."""
    origins = DataOrigin(24, 1003), DataOrigin(24, 1003, block=16, lanes=4, window=3)
    digests = [xxhash.xxh3_64_hexdigest(str(samples_of(origin, range(100), seed=5)).encode()) for origin in origins]
    assert digests == ["3178f89743f14412", "da77f9c8f702eae1"]
