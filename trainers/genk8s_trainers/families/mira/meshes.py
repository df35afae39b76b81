"""Render a mesh by casting rays with Embree. This needs no display, and shares only the cameras with our renderer."""

import codecs
import dataclasses
import io
import logging
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import trimesh
from embreex import mesh_construction, rtcore_scene
from PIL import Image

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.data.images import Pixels, decode_texture, texture_colours
from genk8s_trainers.families.mira.cameras import Array, limits_of, rays_of

log = logging.getLogger(__name__)

Y_UP_TO_Z_UP = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])

_SUBPIXELS = 2
_GREY = (180, 180, 180)
_LARGEST_TEXTURE = 1024
_TEXTURE_OPTIONS = re.compile(r"\A(?:-[a-z]+(?:\s+(?:[-+]?[\d.]+|on|off))+\s+)+")
_MOST_FOLDERS = 8
_COMPRESSED = re.compile(rb'"extensionsRequired"\s*:\s*\[[^\]]{0,1000}_(?:draco_mesh|meshopt)_compression')
# The light is fixed in the world, so that a point has the same colour from every side, as the field assumes.
_LIGHT, _AMBIENT = np.array([0.3, -0.4, 0.866], np.float32), 0.45


@dataclasses.dataclass
class Part:
    vertices: Array
    faces: Array
    colours: Array
    """The colours at each face's corners, [faces, 3, 3] in 0 to 255. They tint the texture, if there is one."""
    texture: Pixels | None = None
    uv: Array | None = None

    def colours_at(self, faces: Array, weights: Array) -> Array:
        colours: Array = np.einsum("nk,nkc->nc", weights, self.colours[faces])
        if self.texture is None or self.uv is None:
            return colours
        u, v = np.nan_to_num(np.einsum("nk,nkc->cn", weights, self.uv[self.faces[faces]])) % 1
        height, width = self.texture.shape[:2]
        rows, columns = ((1 - v) * height).astype(int).clip(0, height - 1), (u * width).astype(int).clip(0, width - 1)
        colours *= self.texture[rows, columns] / 255
        return colours


class _Neighbours(trimesh.resolvers.Resolver):  # type: ignore[misc]
    """Look a mesh's materials and textures up among the source's files, so that a mesh cannot read any other path."""

    def __init__(self, files: Mapping[str, SourceFile], folder: str) -> None:
        self._files, self._folder = files, folder
        self._material_folder = folder

    def get(self, key: str) -> bytes:
        file = next(filter(None, map(self._files.get, self._places(key))), None)
        if file is None:
            log.warning("Drawing a mesh in %r without %r, which is not in the source", self._folder or ".", key[:200])
            raise FileNotFoundError(key)
        try:
            if file.suffix == ".mtl":
                self._material_folder = posixpath.dirname(file.name)
                return file.read().removeprefix(codecs.BOM_UTF8)
            # Decode it here, because trimesh would silently skip a damaged texture, or fail on it later.
            decode_texture(content := file.read())
        except BrokenItem as error:
            log.warning("Drawing a mesh without %r: %s", file.name, error)
            raise FileNotFoundError(key) from None
        return content

    def _places(self, key: str) -> Iterator[str]:
        """List the paths to try. Exporters often write a path from their own machine, so its suffixes are tried too."""
        name = _TEXTURE_OPTIONS.sub("", key.strip()).replace("\\", "/")
        for spelling in (name, urllib.parse.unquote(name)):
            steps = spelling.split("/")[-_MOST_FOLDERS:]
            for end in (*("/".join(steps[first:]) for first in range(len(steps))), f"textures/{steps[-1]}"):
                for folder in (self._material_folder, self._folder):
                    yield posixpath.normpath(posixpath.join(folder, end)).lower()

    def namespaced(self, namespace: str) -> "_Neighbours":
        return _Neighbours(self._files, posixpath.join(self._folder, namespace))

    def keys(self) -> list[str]:
        return []

    def write(self, name: str, data: bytes) -> None:
        raise PermissionError(name)


def read_mesh(file: SourceFile, neighbours: Mapping[str, SourceFile], up: str) -> list[Part]:
    """Read a mesh and turn it so that z is up. `neighbours` are the source's files by their names in lower case."""
    content, kind = file.read().removeprefix(codecs.BOM_UTF8), file.suffix[1:]
    if kind == "obj":
        content = content.replace(b"\t", b" ")
    if kind == "glb" and _COMPRESSED.search(content):
        raise BrokenItem("its geometry is compressed; export it without Draco or meshopt")
    try:
        resolver = _Neighbours(neighbours, posixpath.dirname(file.name))
        scene = trimesh.load_scene(io.BytesIO(content), kind, resolver=resolver, process=False)
        parts = _parts_of(scene)
    except (BrokenItem, MemoryError):
        raise
    except Exception as error:
        # trimesh's readers raise many different exception types for damaged files.
        raise BrokenItem(f"it is not a whole {kind.upper()} file ({str(error)[:100]})") from None
    if not parts:
        raise BrokenItem("it has no faces")
    if up == "y" or (up == "auto" and kind != "ply"):
        return [dataclasses.replace(part, vertices=part.vertices @ Y_UP_TO_Z_UP.T) for part in parts]
    return parts


def _parts_of(scene: Any) -> list[Part]:
    """Flatten a scene. `scene.dump` is avoided, because it loses the vertex colours of a mesh with a material."""
    parts = {
        name: _part_of(mesh)
        for name, mesh in scene.geometry.items()
        if isinstance(mesh, trimesh.Trimesh) and len(mesh.faces)
    }
    return [
        dataclasses.replace(parts[name], vertices=trimesh.transform_points(parts[name].vertices, transform))
        for transform, name in map(scene.graph.get, scene.graph.nodes_geometry)
        if name in parts
    ]


def _part_of(mesh: Any) -> Part:
    vertices, faces, visual = np.asarray(mesh.vertices), np.asarray(mesh.faces), mesh.visual
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise BrokenItem("a face names a vertex that it does not have")
    colours, texture, uv = np.array(_GREY), None, None
    if visual.kind == "vertex":
        colours = visual.vertex_colors[faces, :3]
    elif visual.kind == "face":
        colours = visual.face_colors[:, None, :3]
    elif visual.kind == "texture":
        painted = visual.vertex_attributes.get("color", mesh.vertex_attributes.get("color"))
        if not _is_placeholder(visual.material):
            colours, texture = _material_of(visual.material)
        elif painted is not None:
            colours = np.full(3, 255)
        if painted is not None:
            colours = colours / 255 * trimesh.visual.color.to_rgba(painted)[faces, :3]
        uv = np.asarray(visual.uv, np.float32) if np.shape(visual.uv) == (len(vertices), 2) else None
    return Part(vertices, faces, np.broadcast_to(colours.astype(np.float32), (len(faces), 3, 3)), texture, uv)


def _is_placeholder(material: Any) -> bool:
    """Detect the dark placeholder image that trimesh gives a mesh with texture coordinates but no material."""
    image = getattr(material, "image", None)
    return image is not None and image.format is None


def _material_of(material: Any) -> tuple[Array, Pixels | None]:
    if isinstance(material, trimesh.visual.material.PBRMaterial):
        tint, image = material.baseColorFactor, material.baseColorTexture
    else:
        tint, image = material.diffuse if material.image is None else None, material.image
    if image is not None:
        image = texture_colours(image)
        image.thumbnail((_LARGEST_TEXTURE, _LARGEST_TEXTURE))
    return np.full(3, 255) if tint is None else np.asarray(tint[:3]), None if image is None else np.asarray(image)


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
