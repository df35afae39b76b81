"""glTF, STL and MeshLab's PLY have the colours that a viewer shows."""

import json
import struct

import numpy as np
import pytest
import trimesh
from PIL import Image
from trimesh.visual.material import PBRMaterial

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.families.mira.surface import mesh_file
from genk8s_trainers.families.mira.views import unpack
from tests.data.preparing import encoded, write_files
from tests.families.mira.parts import colour_of, parts_of, prepare

TRIANGLE = {"vertices": [[0, 0, 0], [1, 0, 0], [0, 1, 1]], "faces": [[0, 1, 2]], "process": False}


def gltf_files(texture=None, change=lambda material: None):
    mesh = trimesh.Trimesh(**TRIANGLE)
    mesh.visual = trimesh.visual.TextureVisuals(np.full((3, 2), 0.25), PBRMaterial(baseColorTexture=texture))
    files = trimesh.Scene(mesh).export(file_type="gltf")
    tree = json.loads(files.pop("model.gltf"))
    change(tree["materials"][0])
    return {"a.gltf": json.dumps(tree).encode(), **files}


def tinted(factor):
    return lambda material: material.setdefault("pbrMetallicRoughness", {}).update(baseColorFactor=[*factor, 1])


def test_factors_are_linear_and_textures_are_not(tmp_path):
    grey = Image.new("RGB", (2, 2), (128,) * 3)
    older = {"KHR_materials_pbrSpecularGlossiness": {"diffuseFactor": [0.216, 0, 1, 1]}}
    for files, colour in [
        (gltf_files(grey), [128, 128, 128]),
        (gltf_files(change=tinted([0.216, 0.0015, 1])), [128, 5, 255]),
        (gltf_files(grey, tinted([0.5, 0, 1])), [92, 0, 128]),
        (gltf_files(change=lambda material: material.update(extensions=older)), [128, 0, 255]),
    ]:
        assert colour_of(*parts_of(tmp_path, files)) == colour


def test_a_texture_lies_where_its_transform_puts_it(tmp_path):
    def moved(material):
        transform = {"KHR_texture_transform": {"offset": [0.25, 0], "scale": [2, 0.5]}}
        material["pbrMetallicRoughness"]["baseColorTexture"]["extensions"] = transform

    quarters = Image.fromarray(np.array([[10, 20], [30, 40]], np.uint8))
    assert colour_of(*parts_of(tmp_path, gltf_files(quarters))) == [30] * 3
    assert colour_of(*parts_of(tmp_path, gltf_files(quarters, moved))) == [20] * 3


def test_a_written_glb_has_linear_colours_and_comes_back_the_same(tmp_path):
    content = mesh_file(trimesh.Trimesh(**TRIANGLE, vertex_colors=[[128, 3, 255]] * 3), "glb")
    assert colour_of(*parts_of(tmp_path, {"a.glb": content})) == [128, 3, 255]
    assert trimesh.load(tmp_path / "a.glb", force="mesh").visual.vertex_colors[0].tolist() == [55, 0, 255, 255]


def test_a_gltf_without_its_buffer_names_it(tmp_path):
    with pytest.raises(BrokenItem, match=r"geometry is in 'gltf_buffer.*\.bin'"):
        parts_of(tmp_path, {"a.gltf": gltf_files()["a.gltf"]})


def test_textures_that_cannot_be_decoded_are_not_drawn_as_white(tmp_path):
    files = gltf_files()
    files["a.gltf"] = json.dumps(json.loads(files["a.gltf"]) | {"extensionsRequired": ["KHR_texture_basisu"]})
    with pytest.raises(BrokenItem, match="KTX2"):
        parts_of(tmp_path, files)


def test_gltf_and_both_kinds_of_stl_are_prepared(tmp_path):
    box = trimesh.creation.box()
    files = {"b.stl": box.export(file_type="stl"), "c.STL": box.export(file_type="stl_ascii").encode()}
    source = write_files(tmp_path / "source", gltf_files(change=tinted([1, 0, 0])) | files)
    views = [unpack(record, 0) for record in prepare(source, tmp_path / "data").train.scan()]
    hues = sorted((view[view[..., 3] == 255][0, :3] > 0).tolist() for view in views)
    assert hues == [[True, False, False], [True, True, True], [True, True, True]]


def meshlab(form, polygons):
    """Two faces that share white vertices. The first shows the left of one texture, the second the right of another."""
    header = [
        *("ply", f"format {form} 1.0", "comment TextureFile first skin.png", "comment TextureFile second.png"),
        "element vertex 4",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue", "alpha")),
        *("element face 2", "property list uchar int vertex_indices", "property list uchar float texcoord"),
        *("property int texnumber", "end_header", ""),
    ]
    rows = [("<3f4B", *place, *[255] * 4) for place in [(0, 0, 0), (1, 0, 0), (1, 1, 0), (0, 1, 1)]]
    for number, face in enumerate(polygons):
        count, uv = len(face), [0.25 + number / 2, 0.5] * len(face)
        rows.append((f"<B{count}iB{2 * count}fi", count, *face, 2 * count, *uv, number))
    body = [(" ".join(map(str, row[1:])) + "\n").encode() if form == "ascii" else struct.pack(*row) for row in rows]
    return "\n".join(header).encode() + b"".join(body)


@pytest.mark.parametrize("form", ["ascii", "binary_little_endian"])
@pytest.mark.parametrize("polygons", [[(0, 1, 2), (0, 2, 3)], [(0, 1, 2, 3), (3, 2, 1, 0)]], ids=["triangles", "quads"])
def test_meshlabs_ply_shows_each_faces_own_texture(tmp_path, form, polygons):
    first, second = (encoded(Image.fromarray(np.array([row], np.uint8))) for row in ([10, 20], [30, 40]))
    parts = parts_of(tmp_path, {"a.ply": meshlab(form, polygons), "first skin.png": first, "second.png": second})
    assert [colour_of(part) for part in parts] == [[10] * 3, [40] * 3]
    assert [len(part.faces) for part in parts] == [len(polygons[0]) - 2] * 2
