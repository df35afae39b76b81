import random

from hypothesis import given
from hypothesis import strategies as st

from genk8s_trainers.sweeps.halving import Result, default_rungs, standing_of, step_of


def play(values, rungs, maximize=False, seed=0):
    """Finish some of the pending trials at a time, in a random order, as pods would. `values` is by trial and rung."""
    results, rng = {}, random.Random(seed)
    while (standing := standing_of(results, len(values), rungs, maximize)).pending:
        for trial in rng.sample(standing.pending, rng.randint(1, len(standing.pending))):
            value = values[trial][standing.rung]
            results[standing.rung, trial] = Result("diverged" if value is None else "scored", 1, value)
    return results, standing


scores = st.lists(st.lists(st.none() | st.integers(0, 5), min_size=4, max_size=4), min_size=2, max_size=20)


@given(scores, st.integers(1, 4), st.booleans(), st.integers())
def test_the_timing_of_the_pods_changes_nothing(values, rungs, maximize, seed):
    results, standing = play(values, rungs, maximize, seed)
    assert (results, standing) == play(values, rungs, maximize)
    assert sorted(standing.order) == list(range(len(values)))


@given(scores, st.integers(1, 4), st.booleans())
def test_the_best_that_reached_the_end_wins_and_one_does_if_any_can(values, rungs, maximize):
    results, standing = play(values, rungs, maximize)
    finals = [result.value for (rung, _), result in results.items() if rung == rungs - 1 and result.value is not None]
    assert finals or all(None in trial[:rungs] for trial in values)
    if finals:
        assert results[rungs - 1, standing.order[0]].value == (max if maximize else min)(finals)


def test_each_rung_takes_the_better_half():
    results, _ = play([[trial * 7 % 16] * 4 for trial in range(16)], 4)
    reached = [sorted(result.value for (at, _), result in results.items() if at == rung) for rung in range(4)]
    assert reached == [list(range(size)) for size in (16, 8, 4, 2)]


def test_a_trial_that_was_stopped_takes_the_place_of_finalists_that_diverge():
    results, standing = play([[0, None], [1, None], [2, 9], [3, 8]], 2)
    assert (standing.order[0], results[1, 3].value) == (3, 8)


@given(st.integers(1, 10**6), st.integers(2, 10), st.integers(1, 500))
def test_rungs_rise_to_the_last_step(last, rungs, log_every):
    steps = [step_of(rung, rungs, last, log_every) for rung in range(rungs)]
    assert steps == sorted(steps)
    assert (steps[0] >= 1, steps[-1]) == (True, last)


def test_the_default_rungs():
    assert [default_rungs(trials) for trials in (2, 4, 7, 8, 16, 1000)] == [2, 2, 2, 3, 4, 4]
    assert [step_of(rung, 4, 1000, 20) for rung in range(4)] == [120, 240, 500, 1000]
