"""From object folders and meshes to samples."""

import io
import shutil

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.prepare import Preparation
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.agreement import agreement
from genk8s_trainers.families.mira.cameras import limits_of, rays_of
from genk8s_trainers.families.mira.datasets import TrainingViews, open_objects
from genk8s_trainers.families.mira.prepare import ObjectPreparer
from genk8s_trainers.families.mira.views import squared, unpack
from tests.families.mira.parts import BALL, RADIUS, RED, broken, colour_of, parts_of, prepare, tiny, write_object


def views_of(record):
    return np.stack([unpack(record, number) for number in range(len(record["cameras"]))])


def test_folders_and_zips_with_odd_names_and_strays_give_the_same_objects_on_white(tmp_path):
    poses = write_object(tmp_path / "clean/a")
    clean = prepare(tmp_path / "clean", tmp_path / "data")
    (record,) = clean.train.read([0])
    np.testing.assert_allclose(record["cameras"][:, :16].reshape(-1, 4, 4), poses, atol=1e-6)
    views = views_of(record)
    opacity = views[..., 3:] / 255
    assert 0 < opacity.mean() < 0.2
    np.testing.assert_allclose(views[..., :3], opacity * RED + (1 - opacity) * 255, atol=2)

    write_object(odd := tmp_path / "odd/a chair [1] (old)")
    (odd / "001.png").rename(odd / "001.PNG")
    for stray in (odd / ".DS_Store", odd / "chair.glb", odd.parent / "cover.png", odd.parent / "notes.txt"):
        stray.write_bytes(b"x")
    shutil.make_archive(str(tmp_path / "zips" / odd.name), "zip", odd.parent, odd.name)
    (tmp_path / "zips/cover.png").write_bytes(b"x")
    for source in ("odd", "zips"):
        assert prepare(tmp_path / source, tmp_path / f"{source}-data").fingerprint == clean.fingerprint


def test_bad_views_and_objects_are_named_and_skipped(tmp_path, caplog):
    poses = write_object(folder := tmp_path / "source/a", views=9)
    (folder / "000.npy").unlink()
    (folder / "001.png").unlink()
    np.save(folder / "002.npy", 2 * np.eye(4)[:3])
    np.save(folder / "003.npy", np.diag([1.0, 1, -1, 1]))
    np.save(folder / "004.npy", np.array([{}]))
    np.save(folder / "005.npy", np.full((3, 4), np.nan))
    (folder / "006.png").write_bytes(b"")
    write_object(tmp_path / "source/few", views=1)
    config = tiny("data.held_out=0")
    Preparation(ObjectPreparer(config), str(folder.parent), config.data).run(
        str(tmp_path / "data"), torch.device("cpu")
    )
    for name, reason in [
        ("000.png", "it has no camera"),
        ("001.npy", "it has no image"),
        *[(f"00{number}.png", "its camera is not a rigid pose") for number in (2, 3, 5)],
        ("004.png", "its camera is not a 3x4"),
        ("006.png", "it is empty"),
    ]:
        assert f"'a/{name}': {reason}" in caplog.text
    assert broken(tmp_path / "data") == {"few": "it has 1 usable view, and data.views=2 needs 2"}
    train, _ = open_objects(tiny(f"data.path={tmp_path / 'data'}", "data.views=5"))
    np.testing.assert_allclose(train.records.read([0])[0]["cameras"][:, :16].reshape(-1, 4, 4), poses[7:], atol=1e-6)
    assert TrainingViews(train.records, train.config).batch(np.arange(4), np.random.default_rng(0))[
        "targets"
    ].shape == (4, 5, 12, 12, 4)


def test_inverted_cameras_are_called_so_and_the_advice_works(tmp_path):
    write_object(tmp_path / "inverted", stored=lambda pose: pose)
    with pytest.raises(UserError, match=r"look inverted.* 100% with data.cameras=camera_to_world"):
        prepare(tmp_path / "inverted", tmp_path / "refused")
    assert len(prepare(tmp_path / "inverted", tmp_path / "data", "data.cameras=camera_to_world").train) == 1
    write_object(tmp_path / "opencv", stored=lambda pose: np.linalg.inv(pose * [1, -1, -1, 1]))
    with pytest.raises(UserError, match=r"explain only 0% .* Blender's axes"):
        prepare(tmp_path / "opencv", tmp_path / "other")


def test_cameras_of_other_views_do_not_agree(tmp_path):
    write_object(tmp_path / "a", views=8)
    (record,) = prepare(tmp_path / "a", tmp_path / "data").train.read([0])
    silhouettes = views_of(record)[..., 3]
    assert agreement(silhouettes, record["cameras"], 1) == 1
    assert agreement(silhouettes, np.roll(record["cameras"], 1, 0), 1) < tiny().data.min_agreement


@pytest.mark.parametrize("patch", [[], ["loss.patch_size=20"], ["loss.patch_size=12", "loss.patch_stride=4"]])
def test_the_cameras_of_crops_and_patches_see_their_pixels(tmp_path, patch):
    write_object(tmp_path / "a", size=96)
    sizes = "data.image_size=96", "render.size=48", "encoder.source_size=48"
    train, _ = open_objects(
        tiny(f"data.path={tmp_path / 'a'}", "data.held_out=0", "data.min_crop_area=0.5", *sizes, *patch)
    )
    batch = TrainingViews(train.records, train.config).batch(np.arange(4), np.random.default_rng(0))
    source = batch["source_camera"][:, [*range(16), 16, 12, 18, 12, 17, 19, 12, 12, 15]]
    for cameras, inside in (batch["cameras"], batch["targets"][..., 3] > 127), (source, batch["source"][..., 1] < 142):
        origins, directions = rays_of(cameras, inside.shape[-1])
        miss = torch.linalg.cross(torch.tensor(BALL).float() - origins, directions).norm(dim=-1).view_as(inside)
        assert inside.any() and miss[inside].max() < RADIUS + 0.015 and miss[~inside].min() > RADIUS - 0.015
    assert batch["source_camera"][:, 16].min() > 35 / 32


def test_held_out_objects_are_others_and_are_scored_on_other_views():
    train, held_out = open_objects(tiny("data.builtin=shapes", "eval.views=5"))
    seen = {record["pngs"].tobytes() for record in train.records.read(np.arange(len(train)))}
    assert len(seen) + len(held_out) == 16 and not seen & {r["pngs"].tobytes() for r in held_out.records.read([0])}
    batch = held_out.batch(np.arange(len(held_out)))
    assert (batch["cameras"][..., :16] != batch["source_camera"][:, None, :16]).any(-1).all()


def test_data_that_go_against_the_settings_are_refused(tmp_path):
    write_object(tmp_path / "a")
    prepare(tmp_path / "a", tmp_path / "data")
    for override, message in [("render.size=64", "32 pixels a side"), ("data.focal_length=2", "focal_length=1.09375")]:
        with pytest.raises(UserError, match=message):
            open_objects(tiny(f"data.path={tmp_path / 'data'}", override))


@pytest.mark.parametrize("kind", ["glb", "obj", "ply"])
def test_a_mesh_is_centred_scaled_upright_and_seen_by_its_cameras(tmp_path, kind):
    box = trimesh.creation.box([10, 10, 10]).subdivide().subdivide()
    up = 2 if kind == "ply" else 1
    box.visual.vertex_colors = np.where(box.vertices[:, up, None] > 0, [255, 0, 0, 255], [0, 0, 255, 255])
    box.apply_translation([7, 8, 9]).export(tmp_path / f"a box [2].{kind.upper()}")
    (record,) = prepare(tmp_path / f"a box [2].{kind.upper()}", tmp_path / "data").train.read([0])
    views, cameras = views_of(record).reshape(4, -1, 4), torch.tensor(record["cameras"])
    origins, directions = rays_of(cameras, 32)
    near, far = limits_of(origins, directions, 0.5)
    assert (far.numpy()[views[..., 3] == 255] > 0).all() and (far.numpy()[views[..., 3] == 0] < 1e-9).mean() > 0.99
    heights = (origins + near[..., None] * directions)[..., 2].where(torch.tensor(views[..., 3] == 255), 0).numpy()
    redness = views[..., 0].astype(int) - views[..., 2]
    assert redness[heights > 0.35].min() > 50 and redness[heights < -0.1].max() < -50


@pytest.mark.parametrize("kind", ["glb", "obj"])
def test_textures_are_drawn_the_right_way_up(tmp_path, kind):
    ball = trimesh.creation.icosphere(2)
    texture = Image.fromarray(np.repeat(np.array([[[0, 255, 0]], [[0, 0, 255]]], np.uint8), 8, 0))
    ball.visual = trimesh.visual.TextureVisuals(ball.vertices[:, :2] * 0.49 + 0.5, image=texture)
    (tmp_path / "source").mkdir()
    ball.export(tmp_path / f"source/ball.{kind}")
    (record,) = prepare(tmp_path / "source", tmp_path / "data").train.read([0])
    view = unpack(record, int(np.abs(record["cameras"][:, 11]).argmin()))
    assert (view[11, 16, :3] > 0).tolist() == [False, True, False]
    assert (view[22, 16, :3] > 0).tolist() == [False, False, True]


def test_broken_meshes_are_named_and_a_mesh_reads_no_file_outside_its_source(tmp_path):
    (source := tmp_path / "source").mkdir()
    triangle = "v 0 0 0\r\nv 1 0 0\r\nv 0 1 1\r\nusemtl red\r\nf 1 2 3\r\n"
    for folder in (source, tmp_path):
        (folder / "red.mtl").write_text("newmtl red\nKd 1 0 0\n")
    (source / "a.obj").write_text(f"mtllib red.mtl\r\n{triangle}", "utf-8-sig")
    (tmp_path / "outside.mtl").write_text("newmtl red\nKd 1 0 0\n")
    (source / "b.obj").write_text(f"mtllib ../outside.mtl\r\n{triangle}")
    (source / "points.obj").write_text("v 0 0 0\nv 1 1 1\n")
    (source / "dot.obj").write_text("v 1 1 1\nv 1 1 1\nv 1 1 1\nf 1 2 3\n")
    (source / "cut.glb").write_bytes(trimesh.creation.box().export(file_type="glb")[:100])
    red, grey = (views_of(record) for record in prepare(source, tmp_path / "data").train.read([0, 1]))
    assert red[red[..., 3] == 255][:, 1].max() == 0 and np.ptp(grey[..., :3], axis=-1).max() == 0
    reasons = broken(tmp_path / "data")
    assert reasons.keys() == {"points.obj", "dot.obj", "cut.glb"}
    assert "no faces" in reasons["points.obj"] and "one place" in reasons["dot.obj"] and "GLB" in reasons["cut.glb"]


def test_views_are_stored_large_enough_for_the_render_and_the_encoder(tmp_path):
    write_object(tmp_path / "a")
    for setting in ("render.size=20", "encoder.source_size=20"):
        train, _ = open_objects(tiny(f"data.path={tmp_path / 'a'}", "data.held_out=0", setting))
        assert views_of(train.records.read([0])[0]).shape == (4, 20, 20, 4)


def png_of(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


CORNERS = "v 0 0 0\nv 1 0 0\nv 0 1 1\n"
MAPPED = "vt 0 0\nvt 1 0\nvt 0 1\nusemtl m\nf 1/1 2/2 3/3\n"
OBJ, MTL = f"mtllib m.mtl\n{CORNERS}{MAPPED}", "newmtl m\nmap_Kd t.png\n"
DARK = png_of(np.full((2, 2), 51, np.uint8))
PLY = (
    "ply\nformat ascii 1.0\nelement vertex 3\n"
    + "".join(f"property float {name}\n" for name in "xyzst")
    + "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))
    + "element face 1\nproperty list uchar int vertex_indices\nend_header\n"
    + "0 0 0 0 0 51 51 51\n1 0 0 1 0 51 51 51\n0 1 1 0 1 51 51 51\n3 0 1 2\n"
)


@pytest.mark.parametrize(
    "files",
    [
        {"a.obj": OBJ.replace(" ", "\t"), "m.mtl": "\ufeffnewmtl m\r\nKd 0.2 0.2 0.2\r\n"},
        {"a.obj": OBJ, "m.mtl": MTL.replace("t.png", "-s 1 1 1 -clamp on t.png"), "t.png": DARK},
        {"a.obj": OBJ, "m.mtl": MTL.replace("t.png", "C:\\me\\maps\\T.PNG"), "maps/t.png": DARK},
        {"a.obj": OBJ, "m.mtl": MTL, "textures/t.png": DARK},
        {"a.obj": OBJ.replace("m.mtl", "more/m.mtl"), "more/m.mtl": MTL, "more/t.png": DARK},
        {"a.obj": OBJ, "m.mtl": MTL, "t.png": png_of(np.full((2, 2), 51 * 257, np.uint16))},
        {"a.obj": CORNERS.replace("\n", " 0.2 0.2 0.2\n") + MAPPED},
        {"a.ply": PLY},
    ],
)
def test_a_mesh_has_its_colour_however_it_was_saved(tmp_path, files):
    (part,) = parts_of(tmp_path, files)
    assert colour_of(part) == [51, 51, 51]


def test_a_damaged_texture_is_named_and_the_mesh_is_kept(tmp_path, caplog):
    assert parts_of(tmp_path, {"a.obj": OBJ, "m.mtl": MTL, "t.png": DARK[:45]})[0].texture is None
    assert "without 't.png': it is damaged" in caplog.text


def test_a_glb_keeps_its_transforms_and_the_vertex_colours_under_its_material(tmp_path):
    box = trimesh.creation.box()
    box.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial())
    box.visual.vertex_attributes["color"] = np.tile(np.array([0, 200, 0, 255], np.uint8), (8, 1))
    scene = trimesh.Scene({"box": box})
    scene.graph.update("arm", translation=[5, 0, 0])
    scene.graph.update("twin", "arm", matrix=np.diag([2.0, 2, 2, 1]), geometry="box")
    parts = parts_of(tmp_path, {"a.glb": scene.export(file_type="glb")})
    assert sorted(part.vertices.max(0).tolist() for part in parts) == [[0.5, 0.5, 0.5], [6, 1, 1]]
    assert [colour_of(part) for part in parts] == [[0, 229, 0]] * 2


def test_a_compressed_glb_is_called_so(tmp_path):
    content = trimesh.Scene(trimesh.creation.box()).export(
        file_type="glb", tree_postprocessor=lambda tree: tree.update(extensionsRequired=["KHR_draco_mesh_compression"])
    )
    with pytest.raises(BrokenItem, match="without Draco"):
        parts_of(tmp_path, {"a.glb": content})


@pytest.mark.parametrize("size", [(40, 20), (20, 40), (300, 3)])
def test_a_image_is_padded_with_white_and_not_stretched(size):
    dark = squared(Image.new("RGB", size), 20)[..., 0] < 255
    expected = [max(1, 20 * side // max(size)) for side in size]
    assert [dark.any(0).sum(), dark.any(1).sum()] == expected and dark[9:11, 9:11].any()


def test_a_mesh_that_is_not_read_counts_as_broken_unless_its_export_is_there(tmp_path):
    (source := tmp_path / "source").mkdir()
    trimesh.creation.box().export(source / "a.glb")
    for name in ("a.blend", "b.FBX"):
        (source / name).write_bytes(b"x")
    prepare(source, tmp_path / "data")
    assert broken(tmp_path / "data") == {"b.FBX": ".fbx meshes are not read; export it as .glb"}
    assert Image.open(tmp_path / "data/contact-sheet.png").convert("L").getextrema()[0] < 200
