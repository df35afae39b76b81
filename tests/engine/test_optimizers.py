"""8-bit AdamW. The other optimisers are in test_updates.py."""

import copy

import pytest
import torch
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import merge
from tests.support.updating import configured_updater


def updater_of(model, name="adamw8bit"):
    config = merge(Config, {"optim.name": name, "optim.weight_decay": 0.1, "optim.clip_norm": 0, "optim.lr": 0.01})
    return configured_updater(model, lambda _, parameter: parameter.ndim > 1, config)


def update(updater, model, steps, scale=1.0):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in model.parameters():
            parameter.grad = scale * torch.randn(parameter.shape, generator=generator)
        updater.apply(step, 1.0)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Conv2d(24, 24, 3)


def test_it_follows_adamw_with_a_quarter_of_the_state(model):
    first, twin = model.weight.detach().clone(), copy.deepcopy(model)
    small, full = updater_of(model), updater_of(twin, "adamw")
    update(small, model, range(10))
    update(full, twin, range(10))
    assert (model.weight - twin.weight).norm() < 0.03 * (twin.weight - first).norm()
    torch.testing.assert_close(model.bias, twin.bias)
    assert small.optimizer.tensors()["weight.state1"].nbytes * 4 == full.optimizer.tensors()["weight.exp_avg"].nbytes


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_its_tensors_are_its_whole_state_and_a_skipped_update_leaves_no_trace(model, layout):
    resumed = copy.deepcopy(model).to(memory_format=layout)
    whole, fresh = updater_of(model), updater_of(resumed)
    # As a checkpoint does, which takes the tensors once and then reads and writes them in place.
    saved, loaded = whole.optimizer.tensors() | model.state_dict(), fresh.optimizer.tensors() | resumed.state_dict()
    update(whole, model, range(3))
    for name, tensor in loaded.items():
        tensor.copy_(saved[name])
    update(fresh, resumed, [3], torch.nan)
    update(fresh, resumed, range(3, 6))
    update(whole, model, range(3, 6))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert saved["weight.step"] == 6
