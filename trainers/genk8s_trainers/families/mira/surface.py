"""A coloured mesh from an object's planes."""

from typing import Any

import numpy as np
import torch
import trimesh
from skimage.measure import marching_cubes
from torch import Tensor

from genk8s_trainers.families.mira.cameras import Array
from genk8s_trainers.families.mira.gltf import glb_file
from genk8s_trainers.families.mira.meshes import Y_UP_TO_Z_UP
from genk8s_trainers.families.mira.renderer import Renderer


def closed(densities: Array) -> Array:
    """Zero the grid's outermost layer, so that the mesh is closed even where the object touches the cube."""
    return np.pad(densities[1:-1, 1:-1, 1:-1], 1)


def surface(renderer: Renderer, planes: Tensor, densities: Array, threshold: float) -> Any:
    """Where one object's grid of densities crosses the threshold, as a `Trimesh` that faces outward."""
    indices, faces, _, _ = marching_cubes(densities, threshold, method="lorensen")
    vertices = (indices * 2 / (len(densities) - 1) - 1) * renderer.extent
    colours, _ = renderer.query(planes, torch.tensor(vertices[None], dtype=torch.float32, device=planes.device))
    painted = (colours[0].clamp(0, 1) * 255).round().byte().cpu().numpy()
    return trimesh.Trimesh(vertices, faces[:, ::-1], vertex_colors=painted, process=False)


def mesh_file(mesh: Any, kind: str) -> bytes:
    """A PLY keeps z up. In a GLB y is up, as that format demands."""
    if kind == "glb":
        return glb_file(mesh.vertices @ Y_UP_TO_Z_UP, mesh.faces, mesh.visual.vertex_colors)
    content: bytes = mesh.export(file_type=kind)
    return content
