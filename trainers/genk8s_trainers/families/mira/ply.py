"""MeshLab's textured PLY. Each corner of a face has its own texture coordinates, and each face may name its texture."""

import contextlib
import io
import re
from typing import Any

import numpy as np
from PIL import Image
from trimesh.exchange.ply import load_ply
from trimesh.visual.color import to_rgba

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.images import Pixels
from genk8s_trainers.families.mira.cameras import Array
from genk8s_trainers.families.mira.neighbours import Neighbours
from genk8s_trainers.families.mira.parts import GREY, WHITE, Part, checked_faces, texture_of

_CORNER_COORDINATES = re.compile(rb"^property\s+list\s+\w+\s+\w+\s+texcoord\b", re.MULTILINE)
_TEXTURE = re.compile(rb"^comment\s+TextureFile\s+(.+)", re.MULTILINE | re.IGNORECASE)


def is_meshlab(content: bytes) -> bool:
    return bool(_CORNER_COORDINATES.search(_header(content)))


def meshlab_parts(content: bytes, neighbours: Neighbours) -> list[Part]:
    """One part for each texture. Colours of vertices or faces tint it."""
    mesh = load_ply(io.BytesIO(content), fix_texture=False, skip_materials=True)
    if "faces" not in mesh:
        return []
    faces, fields = checked_faces(mesh["faces"], mesh["vertices"]), mesh["metadata"]["_ply_raw"]["face"]
    uv = _column(fields, "texcoord")
    if uv.shape != (len(faces), 2 * faces.shape[1]):
        raise BrokenItem("its textured faces differ in their number of corners; export it with triangles only")
    numbers = _column(fields, "texnumber").ravel() if "texnumber" in fields["properties"] else np.zeros(len(faces))
    names = dict(enumerate(name.decode().strip() for name in _TEXTURE.findall(_header(content))))
    fan = [[0, corner - 1, corner] for corner in range(2, faces.shape[1])]
    parts = []
    for number in np.unique(numbers):
        chosen = np.flatnonzero(numbers == number)
        corners = faces[chosen][:, fan].reshape(-1, 3)
        texture = _texture(names[number], neighbours) if number in names else None
        if mesh.get("vertex_colors") is not None:
            colours = to_rgba(mesh["vertex_colors"])[corners, :3]
        elif mesh.get("face_colors") is not None:
            colours = to_rgba(mesh["face_colors"])[chosen.repeat(len(fan)), None, :3]
        else:
            colours = GREY if texture is None else WHITE
        places = uv[chosen].reshape(len(chosen), -1, 2)[:, fan].reshape(-1, 2).astype(np.float32)
        vertices = mesh["vertices"][corners.ravel()].astype(np.float64)
        parts.append(Part(vertices, np.arange(corners.size).reshape(-1, 3), colours, texture, places))
    return parts


def _header(content: bytes) -> bytes:
    return content[: content.find(b"end_header")]


def _column(element: Any, name: str) -> Array:
    """In a binary file, a list comes with its length."""
    values = np.asarray(element["data"][name])
    return values["f1"] if values.dtype.names else values


def _texture(name: str, neighbours: Neighbours) -> Pixels | None:
    with contextlib.suppress(FileNotFoundError):
        return texture_of(Image.open(io.BytesIO(neighbours.get(name))))
    return None
