"""An initialisation that suits short runs. The original's planes start as independent noise in every texel."""

import math

import torch
from torch import nn

from genk8s_trainers.families.mira.field import Field
from genk8s_trainers.families.mira.transformer import ModulatedNorm, TriplaneDecoder

_PLANE_AXES = ([0, 1], [0, 2], [2, 1])
_FREQUENCY = 2.0


@torch.no_grad()
def begin_smooth(decoder: TriplaneDecoder, field: Field) -> None:
    """Make the planes start smooth, so that what one texel learns also helps its neighbours."""
    width, steps = decoder.pos_embed.shape[-1], torch.linspace(-1, 1, decoder.side)
    places, waves = torch.cartesian_prod(steps, steps).flip(1), _FREQUENCY * torch.randn(3, width)
    angles = [places @ waves[axes] + 2 * math.pi * torch.rand(width) for axes in _PLANE_AXES]
    decoder.pos_embed.copy_(torch.cat(angles).sin())
    decoder.upsample.weight.copy_(torch.randn_like(decoder.upsample.weight[..., :1, :1]) * width**-0.5)
    for module in decoder.modules():
        if isinstance(module, ModulatedNorm):
            for parameter in module.gamma_beta_mlp.parameters():
                parameter.mul_(0.1)
    for layer in field.net[:-1]:
        if isinstance(layer, nn.Linear):
            nn.init.kaiming_normal_(layer.weight)
    field.net.get_parameter("6.weight").mul_(0.1)
