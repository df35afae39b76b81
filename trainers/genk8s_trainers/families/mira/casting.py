"""Render a mesh by casting rays with Embree. This needs no display, and shares only the cameras with our renderer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from embreex import mesh_construction, rtcore_scene
from PIL import Image

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.images import Pixels
from genk8s_trainers.families.mira.cameras import Array, limits_of, rays_of
from genk8s_trainers.families.mira.parts import Part

_SUBPIXELS = 2
# The light is fixed in the world, so that a point has the same colour from every side, as the field assumes.
_LIGHT, _AMBIENT = np.array([0.3, -0.4, 0.866], np.float32), 0.45


def render_mesh(parts: Sequence[Part], cameras: Array, size: int) -> list[Pixels]:
    """The views of a mesh that is centred and scaled into the cube from -0.5 to 0.5."""
    scene, normals = rtcore_scene.EmbreeScene(), []
    for corners in _normalised(parts):
        mesh_construction.TriangleMesh(scene, corners)
        crossed = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals.append(crossed / np.linalg.norm(crossed, axis=1, keepdims=True).clip(1e-20))
    views = [_view(scene, parts, normals, camera, size) for camera in cameras]
    if not any(view[..., 3].any() for view in views):
        raise BrokenItem("no view shows any of it")
    return views


def _normalised(parts: Sequence[Part]) -> list[Array]:
    triangles = [part.vertices[part.faces] for part in parts]
    bounds = np.array([[each.min((0, 1)), each.max((0, 1))] for each in triangles])
    low, high = bounds.min((0, 1)), bounds.max((0, 1))
    if not np.isfinite(bounds).all() or not (high - low).any():
        raise BrokenItem("its vertices are not finite, or all in one place")
    return [((each - (low + high) / 2) / (high - low).max()).astype(np.float32) for each in triangles]


def _view(scene: Any, parts: Sequence[Part], normals: Sequence[Array], camera: Array, size: int) -> Pixels:
    side = size * _SUBPIXELS
    origins, directions = rays_of(torch.tensor(camera), side)
    cast = limits_of(origins, directions, 0.501)[1].nonzero()[:, 0].numpy()
    headings = directions.numpy()[cast]
    pixels = np.full((side * side, 4), (255, 255, 255, 0), np.uint8)
    hits = scene.run(origins.numpy()[cast], headings, output=1)
    for number in np.unique(hits["geomID"][hits["primID"] >= 0]):
        rays = np.flatnonzero((hits["geomID"] == number) & (hits["primID"] >= 0))
        faces, u, v = (hits[name][rays] for name in ("primID", "u", "v"))
        normal = normals[number][faces]
        # The winding order of a user's faces is unreliable, so the side that the camera sees counts as the outside.
        facing = (normal @ _LIGHT) * -np.sign(np.einsum("nc,nc->n", normal, headings[rays]))
        brightness = _AMBIENT + (1 - _AMBIENT) * (1 + facing) / 2
        colours = parts[number].colours_at(faces, np.stack([1 - u - v, u, v], 1)) * brightness[:, None]
        pixels[cast[rays], :3] = colours.round().clip(0, 255)
        pixels[cast[rays], 3] = 255
    # CMYK stands for four independent channels. In RGBA, Pillow would weight the colours by alpha.
    return np.asarray(Image.frombytes("CMYK", (side, side), pixels.tobytes()).reduce(_SUBPIXELS))
