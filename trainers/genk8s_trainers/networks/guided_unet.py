"""The UNet of Dhariwal and Nichol's guided diffusion, with the names and the order of its checkpoints' tensors."""

import math
from collections.abc import Mapping
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from genk8s_trainers.networks.guided_unet_config import GROUPS, GuidedUNetConfig
from genk8s_trainers.networks.layers import conv3x3, named_sequential, upsample

Layer = TypeVar("Layer", bound=nn.Module)


def zeroed(layer: Layer) -> Layer:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def sinusoids(time: Tensor, width: int) -> Tensor:
    half = width // 2
    rates = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32, device=time.device) / half)
    angles = time.float()[:, None] * rates
    return torch.cat([angles.cos(), angles.sin()], dim=1)


class Float32GroupNorm(nn.GroupNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.float()).to(input.dtype)


def norm(config: GuidedUNetConfig, width: int) -> nn.Module:
    return Float32GroupNorm(GROUPS, width) if config.use_group_norm else nn.Identity()


class ResBlock(nn.Module):
    def __init__(self, config: GuidedUNetConfig, inputs: int, width: int, resize: nn.Module | None = None) -> None:
        super().__init__()
        self.resize, self.scale_shift = resize or nn.Identity(), config.use_scale_shift_norm
        self.in_layers = nn.Sequential(norm(config, inputs), nn.SiLU(), conv3x3(inputs, width))
        self.emb_layers = nn.Sequential(
            nn.SiLU(), nn.Linear(4 * config.num_channels, 2 * width if self.scale_shift else width)
        )
        self.out_layers = nn.Sequential(
            norm(config, width), nn.SiLU(), nn.Dropout(config.dropout), zeroed(conv3x3(width, width))
        )
        self.skip_connection = nn.Identity() if inputs == width else nn.Conv2d(inputs, width, 1)

    def forward(self, features: Tensor, embedding: Tensor) -> Tensor:
        first_norm, silu, first_conv = self.in_layers
        second_norm, _, dropout, second_conv = self.out_layers
        branch = first_conv(self.resize(silu(first_norm(features))))
        shift = self.emb_layers(embedding)[:, :, None, None]
        if self.scale_shift:
            scale, shift = shift.chunk(2, dim=1)
            branch = second_norm(branch) * (1 + scale) + shift
        else:
            branch = second_norm(branch + shift)
        return cast(Tensor, self.skip_connection(self.resize(features)) + second_conv(dropout(silu(branch))))


class Attention(nn.Module):
    def __init__(self, config: GuidedUNetConfig, width: int, upward: bool = False) -> None:
        super().__init__()
        self.heads = config.heads(width, upward)
        self.norm = norm(config, width)
        self.qkv = nn.Conv1d(width, 3 * width, 1)
        self.proj_out = zeroed(nn.Conv1d(width, width, 1))

    def forward(self, features: Tensor, plain: bool) -> Tensor:
        # Apply the 1x1 convolutions as linear layers, because fused attention needs each head's channels contiguous.
        tokens = self.norm(features).flatten(2).transpose(1, 2)
        packed = F.linear(tokens, self.qkv.weight[:, :, 0], self.qkv.bias)
        query, key, value = packed.unflatten(2, (self.heads, 3, -1)).transpose(1, 2).unbind(3)
        if plain:
            scale = query.shape[-1] ** -0.25  # on both factors, which keeps their product within float16
            weights = ((query * scale) @ (key * scale).transpose(2, 3)).float().softmax(dim=-1)
            mixed = weights.to(value.dtype) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        result = F.linear(mixed.transpose(1, 2).flatten(2), self.proj_out.weight[:, :, 0], self.proj_out.bias)
        return features + result.transpose(1, 2).reshape(features.shape)


def downsample(width: int) -> nn.Module:
    return named_sequential(op=nn.Conv2d(width, width, 3, stride=2, padding=1))


class Block(nn.ModuleList):
    """A sequence of layers that passes the embedding to residual blocks, and `plain_attention` to attention."""

    def forward(self, features: Tensor, embedding: Tensor, plain_attention: bool) -> Tensor:
        for layer in self:
            if isinstance(layer, ResBlock):
                features = layer(features, embedding)
            elif isinstance(layer, Attention):
                features = layer(features, plain_attention)
            else:
                features = layer(features)
        return features


class GuidedUNet(nn.Module):
    """The UNet. `image_size` only decides which levels have attention; an input's sides may be any multiples of
    `stride`.

    `label_layers` become attributes, registered after `time_embed` to keep the checkpoints' order. The family calls
    them itself.
    """

    def __init__(
        self,
        config: GuidedUNetConfig,
        image_size: int,
        in_channels: int,
        out_channels: int,
        label_layers: Mapping[str, nn.Module] | None = None,
        zero_output: bool = True,
    ) -> None:
        super().__init__()
        widths, base = config.widths(image_size), config.num_channels
        self.base, self.stride, self.use_checkpoint = base, config.stride(image_size), config.use_checkpoint
        self.time_embed = nn.Sequential(nn.Linear(base, 4 * base), nn.SiLU(), nn.Linear(4 * base, 4 * base))
        for name, layer in (label_layers or {}).items():
            self.add_module(name, layer)

        def level_block(level: int, inputs: int, upward: bool) -> Block:
            block = Block([ResBlock(config, inputs, widths[level])])
            if config.attends(level, image_size):
                block.append(Attention(config, widths[level], upward))
            return block

        self.input_blocks = nn.ModuleList([Block([conv3x3(in_channels, widths[0])])])
        skips = [widths[0]]
        for level, width in enumerate(widths):
            for _ in range(config.num_res_blocks):
                self.input_blocks.append(level_block(level, skips[-1], upward=False))
                skips.append(width)
            if level < len(widths) - 1:
                halve = ResBlock(config, width, width, nn.AvgPool2d(2)) if config.resblock_updown else downsample(width)
                self.input_blocks.append(Block([halve]))
                skips.append(width)

        width = widths[-1]
        self.middle_block = Block([ResBlock(config, width, width)])
        self.middle_block.append(Attention(config, width) if config.use_attention else nn.Identity())
        self.middle_block.append(ResBlock(config, width, width))

        self.output_blocks = nn.ModuleList()
        for level in reversed(range(len(widths))):
            for _ in range(config.num_res_blocks + 1):
                block = level_block(level, width + skips.pop(), upward=True)
                self.output_blocks.append(block)
                width = widths[level]
            if level:
                double = nn.Upsample(scale_factor=2.0)
                block.append(ResBlock(config, width, width, double) if config.resblock_updown else upsample(width))

        last = conv3x3(width, out_channels)
        self.out = nn.Sequential(norm(config, width), nn.SiLU(), zeroed(last) if zero_output else last)

    def forward(self, x: Tensor, time: Tensor, label: Tensor | None = None, *, plain_attention: bool = False) -> Tensor:
        """`time` is [batch], whole or not. `label`, [batch, 4 `num_channels`], is added to its embedding.

        Fused attention has no second derivative: pass `plain_attention` to differentiate twice.
        """
        embedding = self.time_embed(sinusoids(time, self.base))
        if label is not None:
            embedding = embedding + label

        def through(block: nn.Module, features: Tensor) -> Tensor:
            if self.use_checkpoint and self.training and torch.is_grad_enabled():
                return cast(Tensor, checkpoint(block, features, embedding, plain_attention, use_reentrant=False))
            return cast(Tensor, block(features, embedding, plain_attention))

        skips = []
        for block in self.input_blocks:
            x = through(block, x)
            skips.append(x)
        x = through(self.middle_block, x)
        for block in self.output_blocks:
            x = through(block, torch.cat([x, skips.pop()], dim=1))
        return cast(Tensor, self.out(x))
