"""The network for rows of numbers."""

import itertools
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from genk8s_trainers.families.jump.config import ModelConfig
from genk8s_trainers.families.jump.layers import linear, time_features, time_path

_SLOPE = 0.02


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, time_width: int, dropout: float) -> None:
        super().__init__()
        self.in_norm, self.in_fc = nn.LayerNorm(inputs), linear(inputs, width)
        self.proj = linear(time_width, width)
        self.out_norm, self.out_fc = nn.LayerNorm(width), linear(width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, h: Tensor, time: Tensor, rows: Tensor | None) -> Tensor:
        shift = self.proj(time)
        h = self.in_fc(F.leaky_relu(self.in_norm(h), _SLOPE)) + (shift if rows is None else F.embedding(rows, shift))
        return cast(Tensor, self.out_fc(self.dropout(F.leaky_relu(self.out_norm(h), _SLOPE))))


class Mlp(nn.Module):
    def __init__(self, settings: ModelConfig, inputs: int, outputs: int, timesteps: int | None = None) -> None:
        """If `timesteps` is given, the costly time embedding is computed once for each step instead of for each row."""
        super().__init__()
        self.width, self.timesteps = settings.base_dim, timesteps
        time_width = settings.temb_dim or 4 * self.width
        multipliers = itertools.islice(itertools.cycle(settings.multiplier), settings.num_layers)
        widths = [self.width, *(self.width * multiplier for multiplier in multipliers)]
        self.embed = time_path(self.width, time_width, nn.LeakyReLU(_SLOPE))
        self.in_fc = linear(inputs, self.width)
        self.layers = nn.ModuleList(
            Block(before, width, time_width, settings.drop_rate) for before, width in itertools.pairwise(widths)
        )
        self.out_fc = nn.Sequential(nn.LeakyReLU(_SLOPE), linear(widths[-1], outputs))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """`t` has a time for each row, or one for all."""
        rows = None
        if self.timesteps and len(t) > self.timesteps:
            # Embed all steps. Finding just the distinct ones would make the CPU wait for the GPU.
            t, rows = torch.arange(self.timesteps, device=t.device), t
        time = F.leaky_relu(self.embed(time_features(t, self.width)), _SLOPE)
        h = self.in_fc(x)
        for layer in self.layers:
            h = layer(h, time, rows)
        return cast(Tensor, self.out_fc(h))
