"""Check that an object's cameras agree with its silhouettes, to catch poses in the wrong convention."""

import numpy as np
import torch
import torch.nn.functional as F

from genk8s_trainers.families.mira.cameras import Array, limits_of, project, rays_of

_SIZE, _RAYS, _DEPTHS = 48, 48, 96
_OTHER_VIEWS = 3


def agreement(silhouettes: Array, cameras: Array, extent: float) -> float:
    """Return the share of silhouette rays that pass through a point that the next few views also see as object.

    This is a visual-hull test, so it gives 1 for correct cameras whatever the shape. `silhouettes` are uint8 [views,
    size, size].
    """
    masks = F.adaptive_max_pool2d(torch.tensor(silhouettes)[:, None].float(), _SIZE) > 0
    # Dilate the masks by the gap between two depth samples, so that a ray cannot step over a thin part.
    wide = F.max_pool2d(masks.float(), 5, 1, 2).flatten(1) > 0
    lenses = torch.tensor(cameras)
    chosen = torch.stack([_spread(mask.flatten()) for mask in masks])[..., None].expand(-1, -1, 3)
    origins, directions = (part.gather(1, chosen) for part in rays_of(lenses, _SIZE))
    near, far = limits_of(origins, directions, extent)
    depths = near[..., None].lerp(far[..., None], torch.linspace(0, 1, _DEPTHS))
    points = (origins[:, :, None] + depths[..., None] * directions[:, :, None]).flatten(1, 2)
    is_possible = (far > near).repeat_interleave(_DEPTHS, 1)
    for shift in range(1, min(_OTHER_VIEWS, len(cameras) - 1) + 1):
        across, down, ahead = project(lenses.roll(shift, 0), points)
        # A point outside an image takes the nearest edge pixel, because a cropped silhouette may continue there.
        columns, rows = ((share.nan_to_num() * _SIZE).clamp(0, _SIZE - 1).long() for share in (across, down))
        is_possible &= (ahead > 0) & wide.roll(shift, 0).gather(1, rows * _SIZE + columns)
    return float(is_possible.view(-1, _DEPTHS).any(1).float().mean())


def _spread(mask: torch.Tensor) -> torch.Tensor:
    inside = mask.nonzero()[:, 0]
    return inside[np.linspace(0, len(inside) - 1, _RAYS).round().astype(np.int64)]
