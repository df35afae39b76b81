"""Volume rendering of three planes on white, as EG3D does it. Only the field's layers follow autocast."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from genk8s_trainers.families.mira.cameras import limits_of, rays_of
from genk8s_trainers.families.mira.config import ModelConfig, RenderConfig
from genk8s_trainers.families.mira.field import Field, density_of

_EMPTY = -torch.finfo(torch.float32).max / 3
"""The raw density outside the cube. It empties both intervals that touch such a point."""


class Views(NamedTuple):
    """Each is [objects, views, channels, size, size]."""

    rgb: Tensor
    opacity: Tensor
    depth: Tensor


class Renderer(nn.Module):
    def __init__(self, model: ModelConfig, config: RenderConfig) -> None:
        super().__init__()
        self.decoder = Field(model.triplane_dim, model.field_dim, model.density_gain)
        self.extent, self.samples, self.chunk_points = model.extent, config.samples_per_ray // 2, config.chunk_points

    def forward(self, planes: Tensor, cameras: Tensor, size: int, noise: tuple[Tensor, Tensor] | None = None) -> Views:
        """Render `cameras` [objects, views, 25].

        `noise` places the coarse and fine samples: [objects, rays, samples].
        """
        prepared = self.decoder.prepare(planes)
        # All views of an object form one list of rays, so that its planes need not be copied for each view.
        origins, directions = (part.flatten(1, 2) for part in rays_of(cameras, size))
        inputs = (origins, directions, *(noise or self._noise(origins)))
        rays = max(1, self.chunk_points // (2 * self.samples * len(planes)))
        chunks = list(zip(*(part.split(rays, 1) for part in inputs), strict=True))
        trace = self._trace
        if len(chunks) > 1 and torch.is_grad_enabled():
            # The noise is an input, so recomputing a chunk in the backward pass draws no random numbers.
            trace = functools.partial(checkpoint, trace, use_reentrant=False, preserve_rng_state=False)
        images = (
            torch.cat([trace(prepared, *chunk) for chunk in chunks], 1).unflatten(1, (-1, size, size)).movedim(-1, 2)
        )
        return Views(*images.split([3, 1, 1], 2))

    def query(self, planes: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """The colour [objects, count, 3] and density [objects, count] at points [objects, count, 3]."""
        prepared, parts = self.decoder.prepare(planes), points.split(max(1, self.chunk_points // len(planes)), 1)
        raw, colours = zip(*(self.decoder(prepared, part / self.extent) for part in parts), strict=True)
        return torch.cat(colours, 1), density_of(torch.cat(raw, 1))

    def density_grid(self, planes: Tensor, size: int) -> Tensor:
        """Return the densities [objects, x, y, z] on a grid that spans the cube from corner to corner."""
        steps = torch.linspace(-self.extent, self.extent, size, device=planes.device)
        slabs = (torch.cartesian_prod(xs, steps, steps) for xs in steps.split(max(1, self.chunk_points // size**2)))
        densities = [self.query(planes, slab.expand(len(planes), -1, -1))[1] for slab in slabs]
        return torch.cat(densities, 1).view(-1, size, size, size)

    def _noise(self, origins: Tensor) -> tuple[Tensor, Tensor]:
        """Place samples randomly in training. Otherwise space them evenly, so that videos do not flicker."""
        shape, device = (*origins.shape[:2], self.samples), origins.device
        if self.training:
            return torch.rand(shape, device=device), torch.rand(shape, device=device)
        even = (torch.arange(self.samples, device=device) + 0.5) / self.samples
        return torch.full_like(even, 0.5).expand(shape), even.expand(shape)

    def _trace(self, prepared: Tensor, origins: Tensor, directions: Tensor, jitter: Tensor, draws: Tensor) -> Tensor:
        """Return each ray's colour, opacity and depth, as [objects, rays, 5]."""

        def field_at(depths: Tensor) -> Tensor:
            points = (origins[:, :, None] + depths[..., None] * directions[:, :, None]) / self.extent
            raw, colours = self.decoder(prepared, points.flatten(1, 2))
            raw = raw.reshape_as(depths).masked_fill((points.abs() > 1).any(-1), _EMPTY)
            return torch.cat([raw[..., None], colours.reshape_as(points)], -1)

        coarse = coarse_depths(*limits_of(origins, directions, self.extent), jitter)
        at_coarse = field_at(coarse)
        fine = fine_depths(coarse, march(coarse, at_coarse[..., 0].detach()), draws)
        depths, order = torch.cat([coarse, fine], -1).sort(stable=True, dim=-1)
        values = torch.cat([at_coarse, field_at(fine)], 2).gather(2, order[..., None].expand(-1, -1, -1, 4))
        weights = march(depths, values[..., 0])
        opacity = weights.sum(-1, keepdim=True)
        rgb = (weights[..., None] * (values[:, :, 1:, 1:] + values[:, :, :-1, 1:])).sum(2) / 2 + (1 - opacity)
        is_seen = opacity > 1e-30
        depth = (weights * _middles(depths)).sum(-1, keepdim=True) / opacity.where(is_seen, 1)
        return torch.cat([rgb, opacity, depth.where(is_seen, depths[..., -1:])], -1)


def coarse_depths(near: Tensor, far: Tensor, jitter: Tensor) -> Tensor:
    count = jitter.shape[-1]
    steps = torch.arange(count, device=jitter.device) + jitter
    return near[..., None] + steps * ((far - near) / (count - 1))[..., None]


def march(depths: Tensor, raw_densities: Tensor) -> Tensor:
    """Return each interval's weight in its ray's colour: T_i (1 - exp(-sigma_i delta_i)), as in NeRF."""
    thickness = density_of(_middles(raw_densities)) * depths.diff()
    # The transmittance T_i is the exponential of a cumsum, because cumprod's gradient synchronises with the GPU.
    return -torch.expm1(-thickness) * torch.exp(-F.pad(thickness[..., :-1], (1, 0)).cumsum(-1))


def fine_depths(depths: Tensor, weights: Tensor, draws: Tensor) -> Tensor:
    """Importance sampling: map each uniform draw to a depth through the inverse CDF of the coarse weights."""
    shares = _middles(torch.maximum(weights[..., 1:], weights[..., :-1])) + (0.01 + 1e-5)
    cumulative = F.pad((shares / shares.sum(-1, keepdim=True)).cumsum(-1), (1, 0))
    above = torch.searchsorted(cumulative, draws.contiguous(), right=True)
    low, high, edges = above - 1, above.clamp(max=shares.shape[-1]), _middles(depths)
    start = cumulative.gather(-1, low)
    span = cumulative.gather(-1, high) - start
    return edges.gather(-1, low).lerp(edges.gather(-1, high), (draws - start) / span.where(span >= 1e-5, 1))


def _middles(values: Tensor) -> Tensor:
    return (values[..., 1:] + values[..., :-1]) / 2
