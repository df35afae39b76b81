"""The network for images."""

import itertools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.jump.config import NORM_GROUPS, ModelConfig
from genk8s_trainers.families.jump.layers import NEAR_ZERO, initialised, linear, time_features, time_path


def _conv(inputs: int, outputs: int, size: int, gain: float = 1.0) -> nn.Conv2d:
    return initialised(nn.Conv2d(inputs, outputs, size, padding=size // 2), gain)


def _norm(width: int) -> nn.GroupNorm:
    return nn.GroupNorm(NORM_GROUPS, width)


def _time_width(settings: ModelConfig) -> int:
    return settings.temb_dim or 4 * settings.hid_channels


class Res(nn.Module):
    def __init__(self, settings: ModelConfig, inputs: int, width: int, resample: nn.Module | None = None) -> None:
        super().__init__()
        self.scale_shift = settings.scale_shift
        self.resample = resample or nn.Identity()
        self.norm1, self.conv1 = _norm(inputs), _conv(inputs, width, 3)
        self.fc = linear(_time_width(settings), width * (1 + self.scale_shift))
        self.norm2, self.conv2 = _norm(width), _conv(width, width, 3, NEAR_ZERO)
        self.dropout = nn.Dropout(settings.drop_rate)
        self.skip = nn.Identity() if inputs == width else _conv(inputs, width, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(self.resample(F.silu(self.norm1(x))))
        shift = self.fc(time)[..., None, None]
        if self.scale_shift:
            scale, shift = shift.chunk(2, 1)
            h = (1 + scale) * self.norm2(h) + shift
        else:
            h = self.norm2(h + shift)
        return cast(Tensor, self.conv2(self.dropout(F.silu(h))) + self.skip(self.resample(x)))


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.project_in, self.project_out = _conv(width, 3 * width, 1), _conv(width, width, 1, NEAR_ZERO)

    def forward(self, x: Tensor) -> Tensor:
        # The fused kernels want a heads axis, and the channels last in memory.
        query, key, value = self.project_in(self.norm(x)).flatten(2).mT.contiguous()[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(query, key, value)
        return cast(Tensor, x + self.project_out(mixed.mT.reshape(x.shape)))


class Chain(nn.Sequential):
    def forward(self, h: Tensor, time: Tensor) -> Tensor:  # type: ignore[override]
        for module in self:
            h = module(h, time) if isinstance(module, Res) else module(h)
        return h


class Unet(nn.Module):
    def __init__(self, settings: ModelConfig, inputs: int, outputs: int) -> None:
        super().__init__()
        self.width = width = settings.hid_channels
        self.blocks = settings.num_res_blocks
        attends = itertools.cycle(settings.apply_attn)
        levels = [(self.width * multiplier, next(attends)) for multiplier in settings.ch_multipliers]
        self.embed = time_path(width, _time_width(settings), nn.SiLU())
        self.in_conv = _conv(inputs, width, 3)

        pushed = [width]
        self.downsamples = nn.ModuleDict()
        for level, (wanted, has_attention) in enumerate(levels):
            entries = self.downsamples[f"level_{level}"] = nn.ModuleList()
            for _ in range(self.blocks):
                entries.append(_block(settings, width, wanted, has_attention))
                width = wanted
            if level < len(levels) - 1:
                entries.append(_halving(settings, width))
            pushed += [width] * len(entries)

        self.middle = Chain(Res(settings, width, width), Attention(width), Res(settings, width, width))

        self.upsamples = nn.ModuleDict()
        for level, (wanted, has_attention) in reversed(list(enumerate(levels))):
            entries = self.upsamples[f"level_{level}"] = nn.ModuleList()
            for _ in range(self.blocks + 1):
                entries.append(_block(settings, width + pushed.pop(), wanted, has_attention))
                width = wanted
            if level:
                entries.append(_doubling(settings, width))
        self.out_conv = nn.Sequential(_norm(width), nn.SiLU(), _conv(width, outputs, 3, NEAR_ZERO))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """`t` has a time for each image, or one for all."""
        time = F.silu(self.embed(time_features(t, self.width)))
        stack = [self.in_conv(x)]
        for level in self.downsamples.values():
            for entry in level.children():
                stack.append(entry(stack[-1], time))
        h = self.middle(stack[-1], time)
        for level in self.upsamples.values():
            for number, entry in enumerate(level.children()):
                h = entry(torch.cat([h, stack.pop()], 1) if number <= self.blocks else h, time)
        return cast(Tensor, self.out_conv(h))


def _block(settings: ModelConfig, inputs: int, width: int, has_attention: bool) -> nn.Module:
    block = Res(settings, inputs, width)
    return Chain(block, Attention(width)) if has_attention else block


def _halving(settings: ModelConfig, width: int) -> nn.Module:
    if settings.resample_with_conv:
        return Chain(nn.ZeroPad2d((0, 1, 0, 1)), initialised(nn.Conv2d(width, width, 3, stride=2)))
    return Res(settings, width, width, nn.AvgPool2d(2)) if settings.resample_with_res else Chain(nn.AvgPool2d(2))


def _doubling(settings: ModelConfig, width: int) -> nn.Module:
    nearest = nn.Upsample(scale_factor=2)
    if settings.resample_with_conv:
        return Chain(nearest, _conv(width, width, 3))
    return Res(settings, width, width, nearest) if settings.resample_with_res else Chain(nearest)
