"""Cameras and their rays.

The world's z is up. A pose is camera-to-world in Blender's axes: x right, y up, looking along -z. A camera is 25
numbers: its pose, and its 3x3 intrinsics as shares of the image's side, each row by row.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

Array = NDArray[Any]
Window = Sequence[float]
"""A window of an image: its left, top, width and height, as fractions of the image's side."""

_TURNTABLE_DISTANCE, _TURNTABLE_HEIGHT = 2.0, 0.8
_FX, _SKEW, _CX, _FY, _CY = 16, 17, 18, 20, 21


def looking_at_origin(positions: ArrayLike) -> Array:
    """Return upright poses [..., 4, 4] that stand at these points and look at the origin."""
    origins = np.asarray(positions, np.float64)
    back = origins / np.linalg.norm(origins, axis=-1, keepdims=True)
    right = np.cross([0, 0, 1], back)
    right /= np.linalg.norm(right, axis=-1, keepdims=True)
    poses = np.broadcast_to(np.eye(4), (*origins.shape[:-1], 4, 4)).copy()
    poses[..., :3, :] = np.stack([right, np.cross(back, right), back, origins], -1)
    return poses


def turntable_poses(frames: int) -> Array:
    angles = 2 * np.pi * np.arange(frames) / frames - np.pi / 2
    radius = np.sqrt(_TURNTABLE_DISTANCE**2 - _TURNTABLE_HEIGHT**2)
    heights = np.full(frames, _TURNTABLE_HEIGHT)
    return looking_at_origin(np.stack([radius * np.cos(angles), radius * np.sin(angles), heights], 1))


def random_poses(count: int, distance: Sequence[float], rng: np.random.Generator) -> Array:
    """Draw poses all around the object, within the range of heights that the original's cameras have."""
    radii, angles = rng.uniform(distance[0], distance[1], count), rng.uniform(0, 2 * np.pi, count)
    heights = rng.uniform(-0.75, np.minimum(1.6, 0.95 * radii))
    across = np.sqrt(radii**2 - heights**2)
    return looking_at_origin(np.stack([across * np.cos(angles), across * np.sin(angles), heights], 1))


def cameras_of(poses: Array, focal_length: float, principal_point: float) -> Array:
    """Add the intrinsics to poses [count, 4, 4], which gives cameras [count, 25]."""
    intrinsics = [focal_length, 0, principal_point, 0, focal_length, principal_point, 0, 0, 1]
    return np.hstack([poses.reshape(-1, 16), np.tile(intrinsics, (len(poses), 1))]).astype(np.float32)


def cropped(camera: Array, window: Window) -> Array:
    """The camera that sees just this window of the image."""
    left, top, width, height = window
    result = camera.copy()
    result[_CX] -= left
    result[_CY] -= top
    result[[_FX, _SKEW, _CX]] /= width
    result[[_FY, _CY]] /= height
    return result


def as_source(cameras: Array) -> Array:
    """Return the 20 numbers that describe the input's camera to the transformer: the pose and four intrinsics."""
    return cameras[..., [*range(16), _FX, _FY, _CX, _CY]]


def rays_of(cameras: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Return the origins and unit directions [..., size², 3] of each pixel's ray, row by row.

    It uses no matrix product, so neither autocast nor TF32 lowers its precision.
    """
    poses = cameras[..., None, :16].unflatten(-1, (4, 4))
    fx, skew, cx, fy, cy = (cameras[..., index, None] for index in (_FX, _SKEW, _CX, _FY, _CY))
    centres = (torch.arange(size, device=cameras.device) + 0.5) / size
    y = (centres[:, None].expand(size, size).flatten() - cy) / fy
    x = (centres.repeat(size) - cx - skew * y) / fx
    directions = x[..., None] * poses[..., :3, 0] - y[..., None] * poses[..., :3, 1] - poses[..., :3, 2]
    return poses[..., :3, 3].expand_as(directions), F.normalize(directions, dim=-1)


def limits_of(origins: Tensor, directions: Tensor, extent: float) -> tuple[Tensor, Tensor]:
    """Where each ray enters and leaves the cube, in front of its camera. Both are 0 for a ray that misses."""
    low, high = (-extent - origins) / directions, (extent - origins) / directions
    near, far = torch.minimum(low, high).amax(-1).clamp(min=0), torch.maximum(low, high).amin(-1)
    hits = far > near
    return near.where(hits, 0), far.where(hits, 0)


def project(cameras: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Project points [..., count, 3] to x and y, as fractions of the image's side, and to their depth."""
    poses = cameras[..., :16].unflatten(-1, (4, 4))
    fx, skew, cx, fy, cy = (cameras[..., index, None] for index in (_FX, _SKEW, _CX, _FY, _CY))
    right, up, back = ((points - poses[..., None, :3, 3]) @ poses[..., :3, :3]).unbind(-1)
    return cx + (skew * up - fx * right) / back, cy + fy * up / back, -back
