"""Summing gradients in buckets over real ranks, and undoing a step whose group breaks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch import nn

from genk8s_trainers.checkpoints.transfer import broadcast_groups
from genk8s_trainers.config.schema import Config, TrainConfig
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine import reducers
from genk8s_trainers.engine.gradients import Gradients, Share
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.monitoring.phase_clock import Clock


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(reducers, "BUCKET_BYTES", 100)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def on_ranks(size, work):
    store = dist.HashStore()

    def rank_does(rank):
        world = World(rank, size, torch.device("cpu"))
        world.meet(lambda: store)
        world.connect()
        result = work(world)
        world.barrier()
        return result, world

    with ThreadPoolExecutor(size) as threads:
        return [result for result, _ in list(threads.map(rank_does, range(size)))]


class Branches(nn.Module):
    """Only the first sample uses `rare`, and none uses `idle`."""

    def __init__(self):
        super().__init__()
        self.first, self.rare, self.idle, self.last = (nn.Linear(4, 4) for _ in range(4))

    def forward(self, inputs):
        hidden, is_rare = self.first(inputs), inputs[:, :1] == 0
        return self.last(hidden + is_rare * self.rare(hidden) if is_rare.any() else hidden).square().mean()


def gradients_on(size, model, inputs, is_exact, reduce_dtype="fp32"):
    train = TrainConfig(global_batch=len(inputs), micro_batch=2, exact=is_exact, reduce_dtype=reduce_dtype)

    def work(world):
        own, share = copy.deepcopy(model), Share(world, Clock(), micro_batches_of(train, world.rank, size))
        batches = [inputs[part.start : part.start + part.size] for part in share.micro_batches]
        _, flags = Gradients(own, train).compute(share, 0, batches, None, flags=lambda: [world.rank == size - 1, False])
        assert flags == [True, False]
        return [parameter.grad for parameter in own.parameters()]

    return on_ranks(size, work)


@pytest.mark.parametrize("is_exact", [False, True])
def test_every_rank_gets_the_whole_batchs_gradient_and_all_flags(is_exact):
    torch.manual_seed(0)
    model, inputs = Branches(), torch.randn(9, 4)
    inputs[0, 0] = 0
    expected = torch.autograd.grad(model(inputs), list(model.parameters()), allow_unused=True)
    found = [of_rank for size in (1, 2, 3) for of_rank in gradients_on(size, model, inputs, is_exact)]
    for gradients in found:
        torch.testing.assert_close(gradients, expected)
        if is_exact:
            torch.testing.assert_close(gradients, found[0], rtol=0, atol=0)


def test_a_sum_in_bf16_sends_half_the_bytes_and_leaves_close_gradients_in_float32(monkeypatch):
    torch.manual_seed(0)
    model, inputs, sent, start_sum = Branches(), torch.randn(9, 4), set(), World.start_sum
    expected = torch.autograd.grad(model(inputs), list(model.parameters()), allow_unused=True)
    monkeypatch.setattr(World, "start_sum", lambda world, t: sent.add((len(t) > 1, t.dtype)) or start_sum(world, t))
    first, *others = gradients_on(3, model, inputs, is_exact=False, reduce_dtype="bf16")
    assert [dtype for is_bucket, dtype in sent if is_bucket] == [torch.bfloat16]
    torch.testing.assert_close(first, expected, rtol=0.02, atol=0.002)
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)


def test_a_sum_in_bf16_is_refused_in_exact_mode():
    with pytest.raises(UserError, match=r"Set train\.reduce_dtype=fp32, or"):
        Config(train=TrainConfig(exact=True, reduce_dtype="bf16")).check()


@pytest.mark.parametrize("is_exact", [False, True])
def test_reductions_begin_before_the_backward_pass_has_ended(is_exact):
    train = TrainConfig(global_batch=2, micro_batch=1, exact=is_exact)

    class Chain(nn.Sequential):
        def forward(self, inputs):
            return super().forward(inputs).sum()

    def work(world):
        model, events, start_sum = Chain(*(nn.Linear(4, 4) for _ in range(3))), [], world.start_sum
        world.start_sum = lambda tensor: events.append("sum") or start_sum(tensor)
        model[0].weight.register_hook(lambda _: events.append("first layer"))
        share = Share(world, Clock(), micro_batches_of(train, world.rank, 2))
        Gradients(model, train).compute(share, 0, [torch.ones(1, 4)], None)
        return events

    assert on_ranks(2, work) == [["sum", "sum", "first layer", "sum"]] * 2


def test_tensors_of_any_type_and_layout_reach_the_other_ranks():
    tensors = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "count": torch.tensor(7),
        "empty": torch.zeros(0, 2),
        "turned": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "half": torch.randn(3).bfloat16(),
        "flags": torch.tensor([True, False]),
    }

    def work(world):
        pieces = broadcast_groups({"model": tensors} if world.rank == 1 else {}, world, 1, lambda: None)
        return {name: tensor.clone() for _, name, tensor in pieces}

    for received in on_ranks(3, work):
        torch.testing.assert_close(received, tensors, rtol=0, atol=0)


def test_a_layer_that_needs_the_default_group_is_refused_for_several_ranks():
    model = nn.Sequential(nn.SyncBatchNorm(2))
    Gradients(model, TrainConfig())
    with pytest.raises(UserError, match="Use BatchNorm"):
        Gradients(model, TrainConfig(), world_sizes=(1, 2))
