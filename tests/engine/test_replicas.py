"""Ranks that compare their states, each on a thread."""

import copy
import time

import pytest
import torch

from genk8s_trainers.config import Config
from genk8s_trainers.engine import replicas
from genk8s_trainers.engine.gradients import Gradients, Share
from genk8s_trainers.engine.replicas import Replicas, ReplicasDifferError
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.engine.setup import set_up
from genk8s_trainers.family import find_family
from genk8s_trainers.monitoring.phase_clock import Clock
from genk8s_trainers.runs import Run
from genk8s_trainers.runs.attempts import AttemptProgress, Failure
from genk8s_trainers.runs.causes import Cause
from genk8s_trainers.runs.claiming import MAX_QUICK_CORRUPTIONS, GaveUpError, begin_attempt
from tests.engine.test_reducers import on_ranks
from tests.support.training import TOY

BATCH = {"inputs": torch.ones(4, 4), "targets": torch.ones(4, 1)}
SOUND, CULPRIT, UNDECIDED = (True, False, True), (False, True, False), (False, False, False)


@pytest.fixture
def verdicts(tmp_path, monkeypatch):
    """After a flip on some ranks, each one's `is_sound`, `is_culprit` and `is_whole`, or None if it noticed nothing."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def run(size, flipped, group, name, *settings, in_a_step, bit=1):
        family = find_family(TOY)
        config = family.resolve("demo", None, settings)
        alone = replicas.World.alone(torch.device("cpu"))
        trainings = [set_up(family.load_task(), copy.deepcopy(config), Run(str(tmp_path)), alone) for _ in range(size)]

        def work(world):
            state, clock = trainings[world.rank].state, Clock()
            own = Replicas(state, world, clock, config.recovery.compare_bits)
            if world.rank in flipped:
                state.groups[group][name].view(-1).view(torch.int32)[world.rank] ^= bit
            try:
                if in_a_step:
                    share = Share(world, clock, micro_batches_of(config.train, world.rank, size), own)
                    Gradients(state.layout.model, config.train).compute(
                        share, 0, [BATCH] * len(share.micro_batches), None
                    )
                else:
                    own.compare()
            except ReplicasDifferError as error:
                assert name in str(error)
                return error.is_sound, error.is_culprit, state.is_whole

        return on_ranks(size, work)

    return run


@pytest.mark.parametrize("setting", ["train.exact=true", "train.exact=false", "train.reduce_dtype=bf16"])
@pytest.mark.parametrize("name", ["layers.0.weight", "frozen.weight"])
def test_the_lowest_bit_of_a_weight_is_found_before_the_update(verdicts, setting, name):
    assert verdicts(3, [0], "model", name, setting, in_a_step=True) == [CULPRIT, SOUND, SOUND]
    assert verdicts(3, [], "model", name, setting, in_a_step=True) == [None] * 3


@pytest.mark.parametrize(
    ("group", "name"), [("optimizer", "layers.0.weight.exp_avg"), ("ema", "layers.0.bias"), ("model", "offset")]
)
def test_the_rest_of_the_state_is_compared_at_a_save(verdicts, group, name):
    assert verdicts(3, [1], group, name, in_a_step=False) == [SOUND, CULPRIT, SOUND]


@pytest.mark.parametrize(("size", "flipped"), [(2, [1]), (4, [2, 3])])
@pytest.mark.parametrize("in_a_step", [False, True])
def test_without_a_majority_no_state_is_kept(verdicts, size, flipped, in_a_step):
    assert verdicts(size, flipped, "model", "layers.0.weight", in_a_step=in_a_step) == [UNDECIDED] * size


def test_devices_that_round_otherwise_are_compared_by_their_norms(verdicts, monkeypatch):
    own = replicas.Peer.own
    monkeypatch.setattr(replicas.Peer, "own", lambda world: own(world)._replace(rounding=str(world.rank == 3)))
    place = "model", "layers.0.weight"
    for in_a_step in (False, True):
        assert verdicts(4, [3], *place, in_a_step=in_a_step) == [None] * 4
    assert verdicts(4, [1], *place, in_a_step=True) == [SOUND, CULPRIT, SOUND, SOUND]
    assert verdicts(4, [3], *place, in_a_step=False, bit=2**27) == [UNDECIDED] * 4


def test_a_job_whose_ranks_come_apart_at_each_step_gives_up(tmp_path):
    run = Run(str(tmp_path))

    def corrupt_attempt(first, last):
        attempt = begin_attempt(run, "toy", Config(), "job", 3, time.time(), kept_step=first)
        attempt.write_progress(AttemptProgress(time.time(), first, last))
        attempt.end(Cause.CORRUPT, Failure("Rank 1 differs."))

    for step in range(0, 1000, 100):
        corrupt_attempt(step, step + 100)
    for step in range(1000, 1000 + MAX_QUICK_CORRUPTIONS):
        corrupt_attempt(step, step + 1)
    with pytest.raises(GaveUpError, match="came apart 5 times in a row"):
        corrupt_attempt(1005, 1006)
