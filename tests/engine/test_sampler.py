import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from genk8s_trainers.config.schema import TrainConfig
from genk8s_trainers.engine.sampler import MicroBatch, micro_batches_of, origin_after, planned_steps, sample_indices
from genk8s_trainers.runs.manifest import DataOrigin


def batch_of(train, set_size, step, ranks=1):
    parts = [part for rank in range(ranks) for part in micro_batches_of(train, rank, ranks)]
    return np.concatenate([sample_indices(train, set_size, step, part) for part in parts])


@given(st.integers(1, 10_000), st.integers(50, 700), st.integers(0, 3))
def test_an_epoch_visits_each_sample_at_most_once_and_drops_less_than_a_batch(set_size, batch, epoch):
    assume(set_size >= batch)
    train, steps = TrainConfig(global_batch=batch), set_size // batch
    seen = np.concatenate([batch_of(train, set_size, epoch * steps + step) for step in range(steps)])
    assert len(set(seen)) == len(seen) > set_size - batch
    assert 0 <= seen.min() <= seen.max() < set_size


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 24), st.booleans(), st.integers(1, 500))
def test_a_step_has_the_same_samples_at_any_size(batch, micro, ranks, exact, set_size):
    assume(ranks <= (-(-batch // micro) if exact else batch))
    train = TrainConfig(global_batch=batch, micro_batch=micro, exact=exact)
    cut = [micro_batches_of(train, rank, ranks) for rank in range(ranks)]
    assert all(parts and all(0 < part.size <= micro for part in parts) for parts in cut)
    if exact:
        assert [part for parts in cut for part in parts] == micro_batches_of(train, 0, 1)
    else:
        assert np.ptp([sum(part.size for part in parts) for parts in cut]) <= 1
    assert (
        batch_of(train, set_size, 7, ranks).tolist()
        == sample_indices(train, set_size, 7, MicroBatch(0, batch)).tolist()
    )


def test_the_order_is_shuffled_anew_by_epoch_and_seed():
    orders = [batch_of(TrainConfig(global_batch=3000, seed=seed), 3000, epoch) for seed in (0, 1) for epoch in (0, 1)]
    correlations = np.corrcoef([np.arange(3000), np.roll(orders[0], 1), *orders])
    assert np.abs(correlations - np.eye(6)).max() < 0.08


def test_a_set_smaller_than_a_batch_is_repeated_evenly_and_a_huge_one_needs_no_table():
    assert np.bincount(batch_of(TrainConfig(global_batch=12), 3, 5)).tolist() == [4, 4, 4]
    assert batch_of(TrainConfig(), 10**15, 10**9).max() > 10**14


@given(st.integers(40, 200), st.lists(st.tuples(st.integers(1, 40), st.integers(1, 9)), min_size=1, max_size=4))
def test_new_batch_sizes_keep_the_place_in_the_data_and_the_number_of_epochs(set_size, stages):
    epochs, step, seen = 40, 0, []
    origin = DataOrigin(stages[0][0])
    for number, (batch, steps) in enumerate(stages, 1):
        train = TrainConfig(steps=None, epochs=epochs, global_batch=batch)
        origin = origin_after(origin, step, train, set_size)
        end = planned_steps(train, set_size, origin) if number == len(stages) else step + steps
        seen += [
            index
            for n in range(step, end)
            for index in sample_indices(train, set_size, n, MicroBatch(0, batch), origin)
        ]
        step = end
    # Each epoch is the beginning of its permutation, and lacks less than one batch.
    for epoch in range(epochs):
        whole = batch_of(TrainConfig(global_batch=set_size), set_size, epoch).tolist()
        length = next((n for n, pair in enumerate(zip(seen, whole, strict=False)) if pair[0] != pair[1]), set_size)
        assert min(length, len(seen)) > set_size - 40
        following = batch_of(TrainConfig(global_batch=set_size), set_size, epoch + 1).tolist()
        # The next epoch may begin with the very sample that this one left out.
        while epoch + 1 < epochs and seen[length] != following[0]:
            length -= 1
        seen = seen[length:]
    assert seen == []


def test_epochs_become_steps():
    assert planned_steps(TrainConfig(steps=None, epochs=3, global_batch=16), 100) == 18
