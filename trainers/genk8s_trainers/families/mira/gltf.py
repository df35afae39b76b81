"""glTF's colours, which are linear apart from those in textures.

trimesh rounds them to 8 bits, which is too coarse for dark linear values. So they pass it as a custom attribute.
"""

import io
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import trimesh

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.families.mira.cameras import Array
from genk8s_trainers.families.mira.neighbours import Neighbours
from genk8s_trainers.families.mira.parts import GREY, Part, checked_faces, linear_of, texture_of

_HEADER = struct.Struct("<4sIII4s")
"""A GLB's mark, version and length, and the length and kind of its first chunk."""
_COLOURS = "_LINEAR_COLOURS"
_SURFACE = "pbrMetallicRoughness"


def read_gltf(content: bytes, neighbours: Neighbours) -> tuple[Any, Callable[[Any], Part]]:
    """The scene of a .gltf or .glb file, and the function that turns one of its meshes into a part."""
    is_binary = content.startswith(b"glTF")
    end = _HEADER.size + _HEADER.unpack_from(content)[3] if is_binary else len(content)
    tree = json.loads(content[_HEADER.size * is_binary : end])
    if any(
        name.endswith(("_draco_mesh_compression", "_meshopt_compression"))
        for name in tree.get("extensionsRequired", ())
    ):
        raise BrokenItem("its geometry is compressed; export it without Draco or meshopt")
    if "KHR_texture_basisu" in tree.get("extensionsRequired", ()):
        raise BrokenItem("its textures are in KTX2; export it with PNG or JPEG")
    for uri in (buffer["uri"] for buffer in tree.get("buffers", ()) if "uri" in buffer):
        if not uri.startswith("data:") and neighbours.find(uri) is None:
            raise BrokenItem(f"its geometry is in {uri[:100]!r}, which is not in the source")
    surfaces = _simplify(tree)
    text = json.dumps(tree).encode()
    if is_binary:
        text += b" " * (-len(text) % 4)
        text = _HEADER.pack(b"glTF", 2, _HEADER.size + len(text) + len(content) - end, len(text), b"JSON") + text
    kind = "glb" if is_binary else "gltf"
    scene = trimesh.load_scene(io.BytesIO(text + content[end:]), kind, resolver=neighbours, process=False)
    return scene, lambda mesh: _part_of(mesh, surfaces)


def glb_file(vertices: Array, faces: Array, colours: Array) -> bytes:
    """`colours` are those of the vertices, in sRGB from 0 to 255."""

    def rename(tree: Any) -> None:
        attributes = tree["meshes"][0]["primitives"][0]["attributes"]
        attributes["COLOR_0"] = attributes.pop(_COLOURS)

    linear = linear_of(colours[:, :3] / 255).astype(np.float32)
    mesh = trimesh.Trimesh(vertices, faces, vertex_attributes={_COLOURS: linear}, process=False)
    content: bytes = trimesh.exchange.gltf.export_glb(mesh, tree_postprocessor=rename)
    return content


def _simplify(tree: Any) -> list[Any]:
    """Leave trimesh only each material's number and base texture. Return the materials' base colours and textures."""
    surfaces = [_surface_of(material) for material in tree.get("materials", ())]
    tree["materials"] = [{"name": str(number), _SURFACE: surface} for number, surface in enumerate(surfaces)]
    for primitive in (primitive for mesh in tree.get("meshes", ()) for primitive in mesh["primitives"]):
        attributes = primitive["attributes"]
        if "COLOR_0" in attributes:
            attributes[_COLOURS] = attributes.pop("COLOR_0")
        mapping = _mapping_of(surfaces[primitive["material"]]) if "material" in primitive else {}
        if (used := f"TEXCOORD_{mapping.get('texCoord', 0)}") in attributes:
            attributes["TEXCOORD_0"] = attributes["_UV"] = attributes[used]
    return surfaces


def _surface_of(material: Any) -> dict[str, Any]:
    older = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness")
    given, name = (material.get(_SURFACE, {}), "baseColor") if older is None else (older, "diffuse")
    return {f"baseColor{kind}": given[name + kind] for kind in ("Factor", "Texture") if name + kind in given}


def _mapping_of(surface: Any) -> Any:
    texture = surface.get("baseColorTexture", {})
    return texture | texture.get("extensions", {}).get("KHR_texture_transform", {})


def _part_of(mesh: Any, surfaces: list[Any]) -> Part:
    vertices, faces = np.asarray(mesh.vertices), checked_faces(mesh.faces, mesh.vertices)
    material, painted = getattr(mesh.visual, "material", None), mesh.vertex_attributes.get(_COLOURS)
    if material is None and painted is None:
        return Part(vertices, faces, GREY)
    surface = {} if material is None else surfaces[int(material.name)]
    colours = np.array(surface.get("baseColorFactor", (1, 1, 1))[:3], np.float32)
    if painted is not None:
        colours = colours * _fractions(painted)[faces, :3]
    texture, uv = texture_of(material and material.baseColorTexture), mesh.vertex_attributes.get("_UV")
    uv = None if uv is None else _placed(_fractions(uv), _mapping_of(surface))
    # White changes nothing, so the texture's values can stay exact.
    return Part(vertices, faces, 255 * colours, texture, uv, is_linear=bool((colours != 1).any()))


def _fractions(values: Array) -> Array:
    return values if values.dtype.kind == "f" else values / np.iinfo(values.dtype).max


def _placed(uv: Array, mapping: Any) -> Array:
    """Scale, turn and move texture coordinates as the material says, and count v from the bottom."""
    u, v = (uv * mapping.get("scale", (1, 1))).T
    cos, sin = np.cos(mapping.get("rotation", 0)), np.sin(mapping.get("rotation", 0))
    across, down = mapping.get("offset", (0, 0))
    return np.stack([across + cos * u + sin * v, 1 - (down - sin * u + cos * v)], 1).astype(np.float32)
