import pytest
import torch

from genk8s_trainers.errors import UserError
from genk8s_trainers.scoring.fidelity import psnr, ssim
from tests.support.vectors import Vector


def test_psnr_of_unclamped_images_is_flowsrs():
    vector = Vector("flowsr", "metrics")
    scores = psnr(1.1 * (vector["out_u8"] / 127.5 - 1), vector["gt_u8"] / 127.5 - 1, 2, eps=1e-10)
    vector.check("psnr", scores.mean())


def test_psnr_and_ssim_are_miras():
    vector = Vector("mira", "metrics")
    images, targets = vector["pred_u8"] / 255, vector["target_u8"] / 255
    vector.check("psnr", psnr(images, targets, 1))
    vector.check("ssim", ssim(images, targets, 1))


def test_bytes_under_autocast_score_the_same():
    vector = Vector("mira", "metrics")
    with torch.autocast("cpu", torch.bfloat16):
        vector.check("psnr", psnr(vector["pred_u8"], vector["target_u8"], 255, eps=1e-8 * 255**2))
        vector.check("ssim", ssim(vector["pred_u8"], vector["target_u8"], 255))


def test_ssim_refuses_images_smaller_than_its_window():
    with pytest.raises(UserError, match="11 pixels a side or more, not 12x10"):
        ssim(torch.zeros(1, 3, 10, 12), torch.zeros(1, 3, 10, 12), 1)
