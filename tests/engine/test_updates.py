import copy

import pytest
import torch
from torch import nn

from genk8s_trainers.config import Config
from genk8s_trainers.config.merge import merge
from genk8s_trainers.distributed.world import World
from genk8s_trainers.engine.ema import Ema
from genk8s_trainers.engine.flops import FlopCounter
from genk8s_trainers.engine.gradients import Gradients, Share
from genk8s_trainers.engine.previews import with_copies
from genk8s_trainers.engine.sampler import micro_batches_of
from genk8s_trainers.monitoring.phase_clock import Clock
from tests.support.updating import configured_updater

CPU = World.alone(torch.device("cpu"))
SUMS = pytest.mark.parametrize("is_exact", [False, True])


class Squares(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)

    def forward(self, inputs):
        return super().forward(inputs).square().mean()


def settings(**values):
    return merge(Config, {key.replace("__", "."): value for key, value in values.items()})


def gradient(is_exact, model, inputs, loss_scale=None):
    config = settings(train__global_batch=len(inputs), train__micro_batch=3, train__exact=is_exact)
    share = Share(CPU, Clock(), micro_batches_of(config.train, 0, 1))
    batches = [{"inputs": inputs[part.start : part.start + part.size]} for part in share.micro_batches]
    scalars, _ = Gradients(model, config.train).compute(share, 0, batches, loss_scale)
    return scalars["loss"], model.weight.grad.clone()


def update(updater, model, step, value):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, value)
    return updater.apply(step, 1.0)


@SUMS
@pytest.mark.parametrize("loss_scale", [None, torch.tensor(2.0**30)])
def test_uneven_slices_add_up_to_the_gradient_of_the_whole_batch(is_exact, loss_scale):
    model, inputs = Squares(), torch.randn(10, 3)
    loss = model(inputs)
    torch.testing.assert_close(
        gradient(is_exact, model, inputs, loss_scale), (loss, *torch.autograd.grad(loss, model.weight))
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e9])
def test_two_bad_slices_do_not_cancel_as_integers(value):
    inputs = torch.randn(6, 3)
    inputs[0, 0] = inputs[3, 0] = value
    assert gradient(True, Squares(), inputs)[1].isnan().all()


@pytest.mark.parametrize(
    ("name", "kind"),
    [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam), ("radam", torch.optim.RAdam), ("sgd", torch.optim.SGD)],
)
def test_updates_are_torchs_own_and_a_skipped_one_leaves_no_trace(name, kind):
    model = Squares()
    twin = copy.deepcopy(model)
    config = settings(
        optim__name=name, optim__lr=0.1, optim__weight_decay=0.1, optim__spike_norm=50, optim__spike_after=1
    )
    updater = configured_updater(model, lambda _, parameter: parameter.ndim > 1, config)
    groups = [{"params": [twin.weight], "weight_decay": 0.1}, {"params": [twin.bias], "weight_decay": 0}]
    plain = kind(groups, lr=0.1, **({"momentum": 0.9} if name == "sgd" else {}))
    for step, (value, applies) in enumerate([(99, True), (0.1, True), (torch.nan, False), (99, False), (-2, True)]):
        norm = update(updater, model, step, value)
        if applies:
            assert norm == pytest.approx(abs(value) * 8**0.5)
            for parameter in twin.parameters():
                parameter.grad = torch.full_like(parameter, value)
            nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
            plain.step()
        torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert updater.skipped() == {"nonfinite": 1, "spike": 1}


def test_the_loss_scale_halves_on_overflow_and_doubles_after_2000_finite_updates():
    model = Squares()
    updater = configured_updater(model, lambda *_: True, settings(train__precision="fp16"))
    update(updater, model, 0, torch.inf)
    for step in range(1, 2001):
        assert updater.loss_scale == 2**15
        update(updater, model, step, 0.1)
    assert updater.loss_scale == 2**16


@pytest.mark.parametrize(("warmup", "decay"), [(False, 0.9), (True, 0.1)])
def test_the_average_follows_the_weights_and_stands_in_for_them(warmup, decay):
    model = Squares()
    ema, first = Ema(model, settings(ema__decay=0.9, ema__warmup=warmup).ema), model.weight.detach().clone()
    model.weight.data += 1
    ema.update(0)
    with with_copies(model, ema.tensors):
        torch.testing.assert_close(model.weight.data, first + 1 - decay)
    torch.testing.assert_close(model.weight.data, first + 1)


def test_flops_of_products_and_attention_are_counted_forward_and_backward():
    layer, tokens = nn.Linear(8, 8, bias=False), torch.randn(2, 3, 5, 8, requires_grad=True)
    with FlopCounter() as products:
        layer(tokens).sum().backward()
    with FlopCounter() as attention:
        nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).sum().backward()
    assert (products.flops, attention.flops) == (3 * 2 * 30 * 8 * 8, (2 + 5) * 2 * 6 * 5 * 5 * 8)
