"""How close images are to their targets, pixel by pixel. Both are [batch, channels, height, width]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from genk8s_trainers.errors import UserError

SSIM_WINDOW = 11
_SSIM_SIGMA = 1.5


def psnr(images: Tensor, targets: Tensor, data_range: float, eps: float = 1e-8) -> Tensor:
    """Return each image's PSNR in decibels. `data_range` is white minus black; `eps` keeps a perfect score finite."""
    errors = (images.float() - targets.float()).square().flatten(1).mean(1)
    return 10 * torch.log10(data_range**2 / (errors + eps))


def ssim(images: Tensor, targets: Tensor, data_range: float) -> Tensor:
    """Return each image's SSIM (Wang et al., 2004), by channel, in Gaussian windows without padding.

    Black must be 0.
    """
    if min(images.shape[2:]) < SSIM_WINDOW:
        raise UserError(
            f"SSIM needs images of {SSIM_WINDOW} pixels a side or more, not {images.shape[3]}x{images.shape[2]}."
        )
    # Use float64, which autocast and TF32 leave alone, because the variances are differences of close numbers.
    x, y = images.double() / data_range, targets.double() / data_range
    mean_x, mean_y = _blur(x), _blur(y)
    product, squares = mean_x * mean_y, mean_x.square() + mean_y.square()
    covariance, variances = _blur(x * y) - product, _blur(x.square() + y.square()) - squares
    similarity = (2 * product + 0.01**2) * (2 * covariance + 0.03**2) / ((squares + 0.01**2) * (variances + 0.03**2))
    return similarity.flatten(1).mean(1).float()


def _blur(images: Tensor) -> Tensor:
    offsets = torch.arange(SSIM_WINDOW, dtype=images.dtype, device=images.device) - SSIM_WINDOW // 2
    window = (-offsets.square() / (2 * _SSIM_SIGMA**2)).softmax(0).expand(images.shape[1], 1, -1)
    across = F.conv2d(images, window[:, :, None, :], groups=len(window))
    return F.conv2d(across, window[:, :, :, None], groups=len(window))
