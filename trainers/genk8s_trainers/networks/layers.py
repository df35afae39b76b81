"""Layers that several networks share."""

from collections import OrderedDict
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn


def named_sequential(**layers: nn.Module) -> nn.Sequential:
    """Run the layers in order. The keywords name their tensors, so that published checkpoints load unchanged."""
    return nn.Sequential(OrderedDict(layers))


def conv3x3(inputs: int, outputs: int, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def upsample(width: int) -> nn.Module:
    """Double the sides by repeating pixels, and then apply a convolution."""
    return named_sequential(enlarge=nn.Upsample(scale_factor=2.0), conv=conv3x3(width, width))


def group_norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, width, eps=1e-6)


class Residual(nn.Module):
    """The main branch of a residual block. A subclass adds the shortcut."""

    def __init__(self, inputs: int, width: int, dropout: float, bias: bool) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(inputs), conv3x3(inputs, width, bias)
        self.norm2, self.conv2 = group_norm(width), conv3x3(width, width, bias)
        self.dropout = nn.Dropout(dropout)

    def branch(self, features: Tensor) -> Tensor:
        features = self.conv1(F.silu(self.norm1(features)))
        return cast(Tensor, self.conv2(self.dropout(F.silu(self.norm2(features)))))
