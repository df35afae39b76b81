"""The demo's generated meshes: one or two stacked parts, each with its own form, size and colour."""

import colorsys
import functools

import numpy as np
import trimesh

from genk8s_trainers.families.mira.cameras import Array
from genk8s_trainers.families.mira.parts import Part

_SECTIONS = 24


@functools.cache
def _forms() -> list[tuple[Array, Array]]:
    """Return each form's vertices and faces, scaled to fill the box from (-0.5, -0.5, 0) to (0.5, 0.5, 1)."""
    make = trimesh.creation
    meshes = [
        make.box(),
        make.icosphere(2),
        make.cylinder(1, 1, sections=_SECTIONS),
        make.cone(1, 1, sections=_SECTIONS),
        make.revolve([[0, 0], [0.35, 0], [1, 1], [0, 1]], sections=_SECTIONS),
        make.revolve([[0, 0], [1, 0], [0.4, 0.5], [1, 1], [0, 1]], sections=_SECTIONS),
    ]
    return [(np.array((mesh.vertices - mesh.bounds[0]) / mesh.extents - [0.5, 0.5, 0]), mesh.faces) for mesh in meshes]


def random_shape(rng: np.random.Generator) -> list[Part]:
    parts, floor = [], 0.0
    count = 1 if rng.random() < 0.3 else 2
    for _ in range(count):
        vertices, faces = _forms()[rng.integers(len(_forms()))]
        width, height = rng.uniform(0.35, 1), rng.uniform(0.6, 1.2) / count
        colour = 255 * np.array(colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.6, 1), rng.uniform(0.6, 1)), np.float32)
        placed = vertices * [width, width, height] + [0, 0, floor]
        parts.append(Part(placed, np.asarray(faces), colour))
        # The next part sinks in a little, so that the two are one body.
        floor += 0.8 * height
    return parts
