"""What makes a step fast holds for every family, and changes no result."""

import pytest
import torch

from genk8s_trainers.engine.gradients import forward
from genk8s_trainers.engine.seeding import seed_all
from genk8s_trainers.family import family_names
from tests.support.stepping import host_waits, stepping
from tests.support.training import train, weights_of


def gradient(loop, module):
    training, device = loop.training, loop.trainer.device
    (batch, *_) = next(loop.trainer.loader.load(range(1), loop.share.micro_batches))
    training.model.zero_grad()
    seed_all("gradient")
    forward(module, batch, "fp32", device)["loss"].backward()
    return torch.cat([parameter.grad.flatten() for parameter in training.model.parameters() if parameter.requires_grad])


@pytest.mark.parametrize("family", family_names())
def test_a_step_never_waits_for_the_device_and_compiles_as_one_graph(family, tmp_path):
    with stepping(tmp_path, family, "tiny", "train.device=cpu") as (loop, step):
        # Layers that begin at zero hide the gradients before them.
        for _ in range(3):
            step()
        assert host_waits(step) == []
        model = loop.training.model
        torch.compiler.reset()
        compiled = gradient(loop, torch.compile(model, backend="eager", fullgraph=True))
        torch.testing.assert_close(compiled, gradient(loop, model), rtol=1e-3, atol=1e-5)


def test_waits_are_noticed():
    values = torch.arange(3.0)
    assert len(host_waits(lambda: (values[0].item(), values[values > 0], values.tolist(), bool(values.any())))) == 4


def test_channels_last_resumes_exactly_and_a_run_may_change_its_layout(tmp_path):
    def train_vq(out, *overrides):
        return train(tmp_path / out, "train.steps=4", *overrides, family="vq", preset="tiny").training.model

    layout = "train.channels_last=true"
    whole = train_vq("whole", layout)
    assert not all(parameter.is_contiguous() for parameter in whole.parameters())
    train_vq("resumed", layout, "train.stop_at=2")
    train_vq("resumed", layout)
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")
    train_vq("changed", layout, "train.stop_at=3")
    torch.testing.assert_close(train_vq("changed").state_dict(), whole.state_dict(), rtol=0, atol=5e-3)
