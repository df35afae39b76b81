"""Reading a user's mesh as coloured parts."""

import codecs
import dataclasses
import io
import posixpath
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import trimesh

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.families.mira.gltf import read_gltf
from genk8s_trainers.families.mira.neighbours import Neighbours
from genk8s_trainers.families.mira.parts import GREY, WHITE, Part, checked_faces, texture_of
from genk8s_trainers.families.mira.ply import is_meshlab, meshlab_parts

Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


def read_mesh(file: SourceFile, neighbours: Mapping[str, SourceFile], up: str) -> list[Part]:
    """Read a mesh and turn it so that z is up. `neighbours` are the source's files by their names in lower case."""
    content, kind = file.read().removeprefix(codecs.BOM_UTF8), file.suffix[1:]
    try:
        parts = _read(content, kind, Neighbours(neighbours, posixpath.dirname(file.name)))
    except (BrokenItem, Genk8sError, MemoryError):
        raise
    except Exception as error:
        # trimesh's readers raise many different exception types for damaged files.
        raise BrokenItem(f"it is not a whole {kind.upper()} file ({str(error)[:100]})") from None
    if not parts:
        raise BrokenItem("it has no faces")
    if up == "y" or (up == "auto" and kind not in ("ply", "stl")):
        return [dataclasses.replace(part, vertices=part.vertices @ Y_UP_TO_Z_UP.T) for part in parts]
    return parts


def _read(content: bytes, kind: str, neighbours: Neighbours) -> list[Part]:
    if kind in ("glb", "gltf"):
        return _parts_of(*read_gltf(content, neighbours))
    if kind == "ply" and is_meshlab(content):
        return meshlab_parts(content, neighbours)
    if kind == "obj":
        content = content.replace(b"\t", b" ")
    # `fix_texture` would reorder a PLY's vertices, but not their colours.
    scene = trimesh.load_scene(io.BytesIO(content), kind, resolver=neighbours, process=False, fix_texture=False)
    return _parts_of(scene, _part_of)


def _parts_of(scene: Any, part_of: Callable[[Any], Part]) -> list[Part]:
    """Flatten a scene. `scene.dump` is avoided, because it loses the vertex colours of a mesh with a material."""
    parts = {
        name: part_of(mesh)
        for name, mesh in scene.geometry.items()
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces)
    }
    return [
        dataclasses.replace(parts[name], vertices=trimesh.transform_points(parts[name].vertices, transform))
        for transform, name in map(scene.graph.get, scene.graph.nodes_geometry)
        if name in parts
    ]


def _part_of(mesh: Any) -> Part:
    vertices, faces, visual = np.asarray(mesh.vertices), checked_faces(mesh.faces, mesh.vertices), mesh.visual
    colours, texture, uv = GREY, None, None
    if visual.kind == "vertex":
        colours = visual.vertex_colors[faces, :3]
    elif visual.kind == "face":
        colours = visual.face_colors[:, None, :3]
    elif visual.kind == "texture":
        painted = visual.vertex_attributes.get("color", mesh.vertex_attributes.get("color"))
        if not _is_placeholder(visual.material):
            texture = texture_of(visual.material.image)
            colours = np.asarray(visual.material.diffuse[:3]) if texture is None else WHITE
        elif painted is not None:
            colours = WHITE
        if painted is not None:
            colours = colours / 255 * trimesh.visual.color.to_rgba(painted)[faces, :3]
        uv = np.asarray(visual.uv, np.float32) if np.shape(visual.uv) == (len(vertices), 2) else None
    return Part(vertices, faces, colours, texture, uv)


def _is_placeholder(material: Any) -> bool:
    """Detect the dark placeholder image that trimesh gives a mesh with texture coordinates but no material."""
    image = getattr(material, "image", None)
    return image is not None and image.format is None
