"""What the MLP and the UNet share: the time embedding and the weight initialisation."""

import math
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

NEAR_ZERO = 1e-5
"""The gain of a layer that ends a residual branch."""


def initialised(layer: Layer, gain: float = 1.0) -> Layer:
    nn.init.xavier_uniform_(layer.weight, gain)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs))


def time_path(width: int, out_width: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(linear(width, out_width), activation, linear(out_width, out_width))


def time_features(t: Tensor, width: int) -> Tensor:
    """Sines and cosines of a step's number, or of a thousand times a continuous time."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half, device=t.device) * (-math.log(10_000) / (half - 1)))
    angles = torch.outer((1000 * t if t.is_floating_point() else t).float(), frequencies)
    return F.pad(torch.cat([angles.sin(), angles.cos()], 1), (0, width % 2))
