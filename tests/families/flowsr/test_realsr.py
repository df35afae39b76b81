import numpy as np
import pytest
import torch
import torch.nn.functional as F

from genk8s_trainers.families.flowsr import FAMILY
from genk8s_trainers.families.flowsr.degrading import enlarged
from genk8s_trainers.families.flowsr.realsr import blur_kernel, blurred, degraded, jpeg, sinc_kernel
from genk8s_trainers.families.flowsr.task import FlowSrTask
from tests.families.using import command, samples
from tests.support.training import train, weights_of
from tests.support.vectors import Vector

REALSR = "ir.degradation=realsr"


def test_the_parts_match_the_original():
    vector = Vector("flowsr", "realsr")
    config, x = vector.config, vector.arrays["x"]
    shape = config["size"], (config["sigma_x"], config["sigma_y"]), config["theta"]
    vector.check("aniso", aniso := blur_kernel(*shape))
    vector.check("generalized_aniso", blur_kernel(*shape, config["beta"]))
    vector.check("plateau_aniso", blur_kernel(*shape, config["beta"], is_plateau=True))
    vector.check("sinc", sinc := sinc_kernel(config["size"], config["cutoff"]))
    vector.check("blurred", np.stack([blurred(x[0], aniso), blurred(x[1], sinc)]))
    vector.check("jpeg", np.stack([jpeg(image, quality) for image, quality in zip(x, config["quality"], strict=True)]))


@pytest.mark.parametrize(("height", "width", "scale"), [(1, 1, 4), (9, 30, 4), (48, 48, 2), (7, 7, 1)])
def test_any_size_gives_a_small_image_that_only_its_generator_decides(height, width, scale):
    pixels = np.random.default_rng(0).integers(64, 193, (height, width, 3), dtype=np.uint8)
    small = np.stack([degraded(pixels, np.random.default_rng(seed), scale) for seed in [*range(20), 0]])
    assert small.shape[1:] == (-(-height // scale), -(-width // scale), 3)
    assert np.array_equal(small[0], small[-1]) and len(np.unique(small, axis=0)) > 10
    assert height < 48 or abs(small.mean() - 128) < 3


def test_the_condition_is_torchs_plain_bicubic():
    small = torch.rand(1, 3, 4, 4)
    assert torch.equal(enlarged(small, FAMILY.resolve("realsr").ir), F.interpolate(small, 16, mode="bicubic"))


def test_both_images_of_a_pair_are_mirrored_alike(monkeypatch):
    model, pairs = FlowSrTask(FAMILY.resolve("tiny", None, [REALSR, "ir.scale_factor=1"]), {}).build_model(), []
    monkeypatch.setattr(model, "loss", lambda clean, condition, *_: pairs.extend([clean, condition]))
    pixels = torch.randint(256, (64, 8, 8, 3), dtype=torch.uint8)
    model(pixels, small=pixels)
    assert torch.equal(*pairs)


def test_it_trains_resumes_exactly_and_scores_each_image_alike_in_any_batch(tmp_path):
    for name, more in (("whole", ()), ("resumed", ("train.stop_at=1",)), ("resumed", ("data.workers=1",))):
        train(tmp_path / name, REALSR, "train.steps=2", *more, family="flowsr", preset="tiny")
    assert weights_of(tmp_path / "resumed") == weights_of(tmp_path / "whole")
    together, alone, plain = (
        command("eval", tmp_path / "whole", "eval.held_out_count=3", setting)["scores"]["psnr_bicubic"]
        for setting in ("eval.batch=3", "eval.batch=1", "ir.degradation=sr_interp")
    )
    assert together == pytest.approx(alone) and together < plain - 1
    assert samples(tmp_path / "whole")["000003.png"].shape == (12, 12, 3)
