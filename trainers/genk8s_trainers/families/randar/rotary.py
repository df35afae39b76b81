"""Two-dimensional rotary positions. A rotation is float32 [..., head width / 2, (cos, sin)]."""

import torch
from torch import Tensor


def rotation_table(side: int, head_dim: int, base: float, trained_side: int = 0, ntk_boundary: int = 0) -> Tensor:
    """The rotation of each cell of a grid, row by row.

    For a grid larger than the trained one, the frequencies from `ntk_boundary` on are stretched to span the same angle.
    """
    frequencies = base ** (-4 * torch.arange(head_dim // 4, dtype=torch.float64) / head_dim)
    if trained_side:
        frequencies[ntk_boundary:] *= (trained_side - 1) / (side - 1)
    along = torch.outer(torch.arange(side), frequencies)
    angles = torch.cat([along.repeat_interleave(side, 0), along.repeat(side, 1)], dim=1)
    return torch.stack([angles.cos(), angles.sin()], dim=-1).float()


def rotate(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn the adjacent pairs of [batch, token, head, width] by each token's rotation."""
    pairs = heads.float().unflatten(-1, (-1, 2))
    rotation = rotation.unsqueeze(2)
    if torch.compiler.is_compiling():
        # torch.compile can fuse this form but not complex numbers. In eager mode, complex numbers are faster.
        (x, y), (cos, sin) = pairs.unbind(-1), rotation.unbind(-1)
        turned = torch.stack([x * cos - y * sin, y * cos + x * sin], dim=-1)
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).type_as(heads)
