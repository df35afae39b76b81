from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.config import FlowConfig
from genk8s_trainers.families.flowsr.datasets import Crops
from genk8s_trainers.families.flowsr.degrading import enlarged
from genk8s_trainers.families.flowsr.losses import times_of, weights_of
from genk8s_trainers.families.flowsr.model import Flow
from genk8s_trainers.families.flowsr.prepare import TILE, records_of
from genk8s_trainers.families.flowsr.restoring import Restoration, noise_at
from genk8s_trainers.families.flowsr.samplers import rk45
from genk8s_trainers.families.flowsr.tiling import tiles
from genk8s_trainers.networks.pixels import as_images


def tiny(*overrides):
    torch.manual_seed(0)
    return Flow(FAMILY.resolve("tiny", None, overrides))


def test_rk45_gives_each_image_what_it_gets_alone():
    rates, start = torch.tensor([0.1, 4.0, 30.0]).view(3, 1, 1, 1), torch.linspace(-1, 1, 36).view(3, 3, 2, 2)

    def solved(chosen):
        calls = torch.zeros(len(chosen))

        def field(x, times, places):
            calls[places] += 1
            return -rates[chosen][places] * x * times.view(-1, 1, 1, 1)

        return rk45(field, start[chosen], 0.0, 1.0, 1e-4), calls

    together, calls = solved([0, 1, 2])
    alone = [torch.cat(parts) for parts in zip(*(solved([number]) for number in range(3)), strict=True)]
    torch.testing.assert_close([together, calls], alone, rtol=0, atol=0)
    torch.testing.assert_close(together, start * (-rates / 2).exp(), rtol=0, atol=1e-3)
    assert calls[0] < calls[1] < calls[2]


def test_rk45_ends_on_a_field_that_is_zero_or_not_finite():
    speeds = torch.tensor([0.0, torch.nan, 1.0]).view(3, 1)
    out = rk45(lambda x, _, places: speeds[places].expand_as(x), torch.ones(3, 2), 0.0, 1.0, 1e-3)
    torch.testing.assert_close(out, (1 + speeds).expand(3, 2), equal_nan=True)


@given(st.integers(1, 300), st.integers(1, 300), st.integers(8, 64), st.integers(1, 16))
def test_tiles_keep_each_pixel_once_from_inside_what_they_see(height, width, side, overlap):
    kept = np.zeros((height, width), int)
    for rows, columns in tiles(height, width, side, overlap):
        kept[rows.kept, columns.kept] += 1
        for span, length in ((rows, height), (columns, width)):
            assert 0 <= span.seen.start <= span.kept.start < span.kept.stop <= span.seen.stop <= length
    assert (kept == 1).all()


@pytest.mark.parametrize("size", [(8, 200_000), (12_000, 16_000)])
def test_tiles_of_a_thin_or_huge_image_are_small_and_cost_little_more_than_its_area(size):
    areas = [rows.length * columns.length for rows, columns in tiles(*size, 256, 32)]
    assert max(areas) <= 2 * 256**2
    assert sum(areas) < 2 * size[0] * size[1]


def test_tiles_of_a_line_are_small_once_they_are_padded_to_the_stride():
    assert max(32 * columns.length for _, columns in tiles(1, 60_000, 256, 32)) <= 2 * 256**2


def test_noise_is_standard_and_the_same_through_every_window():
    whole = noise_at([1, 2], "a", slice(0, 150), slice(0, 200))
    assert torch.equal(noise_at([2], "a", slice(60, 130), slice(127, 129)), whole[1:, :, 60:130, 127:129])
    assert abs(whole.std() - 1) < 0.01
    assert len(whole.unique()) > 0.99 * whole.numel()


@pytest.mark.parametrize("operator", ["ir.mode=bicubic", "ir.mode=nearest", "ir.degradation=sr_avp"])
@torch.no_grad()
def test_tiles_start_from_the_same_image_and_noise_as_the_whole(operator):
    # A new network predicts no velocity, so the result is the start.
    def start(*overrides):
        model = tiny(operator, "ir.scale_factor=3", "sample.refield=4", *overrides)
        return Restoration(model, model.config.sample, small, [7]).images(), model.config.ir

    small = torch.linspace(0, 900, 3 * 13 * 17).sin().view(1, 3, 13, 17)
    torch.testing.assert_close(start("sample.min_size=16")[0], start()[0], rtol=0, atol=1e-4)
    plain, ir = start("sample.min_size=16", "ir.sigma_pertubation=0")
    torch.testing.assert_close(plain, enlarged(small, ir), rtol=0, atol=1e-4)


@settings(max_examples=25)
@given(st.integers(1, 700), st.integers(1, 700), st.integers(1, TILE), st.integers(0, 99))
def test_a_crop_is_a_window_of_its_image_from_five_tiles_at_most(height, width, size, seed):
    rows, columns = np.indices((height, width))
    image = np.stack([rows % 256, columns % 256, rows // 256 * 16 + columns // 256], 2).astype(np.uint8)
    records, read = [*records_of(255 - image, 0, False), *records_of(image, 0, False)], []
    source = SimpleNamespace(read=lambda numbers: read.extend(numbers) or [records[n] for n in numbers])
    index = len(records) // 2 + seed % (len(records) // 2)
    (crop,) = Crops(source, size, True, False).batch(np.array([index]), np.random.default_rng(seed))["pixels"].numpy()
    row, column, tile = crop[0, 0].tolist()
    top, left = row + tile // 16 * 256, column + tile % 16 * 256
    assert crop.shape == (size, size, 3)
    assert np.array_equal(crop[:height, :width], image[top : top + size, left : left + size])
    assert len(read) <= 5


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.num_classes=3"],
        ["model.use_input_skip=true", "fm_model.use_cond=false"],
        ["ir.mode=nearest", "ir.scale_factor=3"],
        ["ir.degradation=noise", "ir.sigma_y=0.1"],
        ["loss.weight_schedule=snr", "fm_model.flow_t_schedule=0.5"],
    ],
)
def test_options_that_crash_the_original_train_on_sides_that_are_no_multiple_of_anything(overrides):
    model, pixels = tiny(*overrides), torch.randint(256, (2, 7, 11, 3), dtype=torch.uint8)
    model(pixels, torch.tensor([0, 2])).backward()
    assert 0 < model.out[2].weight.grad.norm() < torch.inf
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_fraction_is_one_time_and_snr_is_its_own_weight():
    draws = torch.tensor([0.1, 0.9])
    assert times_of(draws, FlowConfig(flow_t_schedule="0.5")).tolist() == [0.5, 0.5]
    assert times_of(draws, FlowConfig(flow_t_schedule="1.0")).tolist() == [1, 1]
    assert times_of(draws, FlowConfig(flow_t_schedule="1")).tolist() == pytest.approx([0.001, 0.001])
    assert weights_of(torch.tensor(0.75), "snr", FlowConfig()) == pytest.approx((0.75 / 0.251) ** 2)


@pytest.mark.parametrize(("is_training", "across", "down"), [(True, 0.5, 0.06), (False, 0, 0)])
def test_only_training_mirrors(is_training, across, down):
    model, pixels = tiny().train(is_training), torch.zeros(4000, 2, 2, 3, dtype=torch.uint8)
    pixels[:, 0, 0] = 255
    model.loss = lambda clean, *_: clean
    where = (model(pixels) == as_images(pixels).max())[:, 0].float().mean(0)
    assert [where[:, 1].sum(), where[1].sum()] == pytest.approx([across, down], abs=0.025)


def test_checkpointed_activations_give_the_same_gradient():
    def gradient(*overrides):
        model = tiny(*overrides)
        for parameter in model.parameters():
            parameter.data.normal_(0, 0.1)
        return torch.autograd.grad(model(torch.randint(256, (2, 8, 8, 3), dtype=torch.uint8)), list(model.parameters()))

    torch.testing.assert_close(gradient("model.use_checkpoint=true"), gradient())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("ir.degradation=realsr ir.sigma_y=0.1", "noise of its own"),
        ("ir.degradation=noise", "Nothing degrades"),
        ("loss.type=pseudo_huber_0", "is unknown"),
        ("fm_model.flow_t_schedule=0", "is unknown"),
        ("fm_model.flow_t_schedule=1.5", "is unknown"),
        ("fm_model.eps=1", "must be below"),
        ("sample.noise_var=1", "blow up"),
        ("sample.noise_var=0.01 sample.use_ode_sampler=heun", "Only .*euler"),
        ("sample.label=0", "no classes"),
        ("ir.calc_LPIPS=true", "val_img_size of 31"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        FAMILY.resolve("tiny", None, overrides.split())
