"""Against the original's outputs. LPIPS, PSNR and SSIM have theirs in tests/scoring."""

import json
import math
import types

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.spatial import KDTree
from torch import nn

from genk8s_trainers.config.merge import merge
from genk8s_trainers.config.settings import settings_of
from genk8s_trainers.engine.schedules import lr_factor
from genk8s_trainers.families.mira import FAMILY, cameras
from genk8s_trainers.families.mira.agreement import agreement
from genk8s_trainers.families.mira.config import MiraConfig, ModelConfig
from genk8s_trainers.families.mira.encoders import VitEncoder
from genk8s_trainers.families.mira.model import Reconstructor
from genk8s_trainers.families.mira.renderer import Renderer, coarse_depths, fine_depths, march
from genk8s_trainers.families.mira.surface import surface
from tests.support.lpips import write_lpips_files
from tests.support.programs import TEST_FILES
from tests.support.updating import configured_updater
from tests.support.vectors import Vector, shapes_file, shapes_of


def config_of(vector, **more):
    given = vector.config
    sizes = {f"model.{key}": given[key] for key in settings_of(ModelConfig) if key in given}
    sizes["render.samples_per_ray"] = given.get("rendering_samples_per_ray", 8)
    return merge(MiraConfig, sizes, {key.replace("__", "."): value for key, value in more.items()})


def below(prefix, tensors):
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def model_of(vector, **more):
    model = Reconstructor(config_of(vector, **more), types.SimpleNamespace(token_dim=vector.config["token_dim"]))
    model.load_state_dict({name: t for name, t in vector.weights().items() if not name.startswith("lpips_loss.")})
    return model.eval()


def renderer_of(vector, weights=None, **more):
    config = config_of(vector, **more)
    renderer = Renderer(config.model, config.render)
    renderer.load_state_dict(below("renderer.", weights or vector.weights()))
    return renderer


def render(renderer, planes, vector):
    noise = [vector[key].view(len(planes), -1, vector[key].shape[-1]) for key in ("jitter", "u")]
    return renderer(planes, vector["render_cameras"], vector.config["render_size"], noise)


def check_views(vector, views):
    vector.check("images_rgb", views.rgb)
    vector.check("images_weight", views.opacity)
    if "hit" in vector.arrays:
        vector.check("images_depth", views.depth.where(vector["hit"].view_as(views.depth), vector["images_depth"]))


def check_gradients(vector, loss, tensors):
    vector.check("loss", loss)
    loss.backward()
    for name in vector.names("grad_norm/"):
        vector.check(f"grad_norm/{name}", tensors[name].grad.norm())
    if "grad_norm_total" in vector.arrays:
        vector.check("grad_norm_total", nn.utils.get_total_norm([tensor.grad for tensor in tensors.values()]))


def targets_of(vector):
    return nn.functional.pad(vector["target_u8"].movedim(2, -1), (0, 1))


@pytest.mark.parametrize("name", ["forward", "forward_packed"])
@pytest.mark.parametrize("chunk", [10**6, 700])
def test_tokens_give_the_originals_planes_images_and_gradients_in_any_chunks(name, chunk):
    vector, seen = Vector("mira", name), {}
    model = model_of(vector, loss__lpips_weight=0, render__chunk_points=chunk)
    for module in vector.names("act/"):
        model.get_submodule(module).register_forward_hook(lambda _, __, out, key=module: seen.update({key: out}))
    planes = model.transformer(vector["tokens"], vector["source_camera"])
    for module in vector.names("act/"):
        vector.check(f"act/{module}", seen[module][0] if module.endswith("attn") else seen[module])
    vector.check("planes", planes)
    check_views(vector, views := render(model.renderer, planes, vector))
    check_gradients(vector, model.loss(views, targets_of(vector))["loss"], dict(model.named_parameters()))


def test_the_whole_loss_is_the_originals_but_for_the_range_that_lpips_gets(tmp_path):
    vector = Vector("mira", "train_step")
    model = model_of(vector, lpips__folder=write_lpips_files(tmp_path, "alex", vector.weights()).folder)
    # This undoes our 2x - 1, and only that.
    model.lpips.register_forward_pre_hook(lambda _, images: tuple((each + 1) / 2 for each in images))
    vector.check("planes", planes := model.transformer(vector["tokens"], vector["source_camera"]))
    vector.check("images_rgb", (views := render(model.renderer, planes, vector)).rgb)
    check_gradients(vector, model.loss(views, targets_of(vector))["loss"], dict(model.named_parameters()))


def test_a_vit_saved_under_its_old_names_gives_the_originals_tokens(tmp_path):
    vector = Vector("mira", "encoder")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "vit", **vector.config}))
    safetensors.torch.save_file(below("transformer.encoder.model.", vector.weights()), tmp_path / "model.safetensors")
    images = vector["image_u8"] / 255
    vector.check("tokens_resized_by_size", VitEncoder(str(tmp_path), 48).train()(images))

    mean, deviation = (torch.tensor(vector.config[key]).view(3, 1, 1) for key in ("image_mean", "image_std"))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [2] * 3}))
    vector.check("tokens_resized_by_size", VitEncoder(str(tmp_path), 48)((images - mean) / deviation * 2 + 0.5))


def test_rays_and_their_limits():
    vector = Vector("mira", "rays")
    origins, directions = cameras.rays_of(vector["cameras"], 5)
    vector.check("origins", origins)
    vector.check("directions", directions)
    near, far = cameras.limits_of(origins, directions, 1)
    vector.check("t0", near.where(far > near, -1))
    vector.check("t1", far.where(far > near, -2))
    across, down, _ = cameras.project(vector["cameras"], origins + 2 * directions)
    torch.testing.assert_close(5 * (down * 5 - 0.5) + across * 5 - 0.5, torch.arange(25.0).expand(3, -1))


def test_the_renderer_alone():
    vector = Vector("mira", "render")
    renderer, planes = renderer_of(vector, render__chunk_points=40), vector["planes"].requires_grad_()
    hit = vector["hit"][..., None]
    limits = cameras.limits_of(*cameras.rays_of(vector["render_cameras"].flatten(0, 1), 6), 1)
    vector.check("depths_coarse", coarse_depths(*limits, vector["jitter"]).where(hit, vector["depths_coarse"]))
    vector.check("depths_fine", fine_depths(vector["depths_coarse"], vector["weights_coarse"], vector["u"]))
    colours, densities = renderer.query(planes, vector["points"])
    vector.check("points_rgb", colours)
    vector.check("points_sigma", densities[..., None])
    vector.check("grid_sigma", renderer.density_grid(planes, 4)[..., None])
    renderer.chunk_points = 10**6
    check_views(vector, views := render(renderer, planes, vector))
    tensors = {"planes": planes, **dict(renderer.named_parameters("renderer"))}
    check_gradients(vector, views.rgb.square().mean(), tensors)


def test_a_march_through_even_matter_follows_beers_law():
    weights = march(torch.linspace(1, 3, 9), torch.full((9,), 1.0))
    torch.testing.assert_close(weights.cumsum(0), 1 - torch.exp(-math.log(2) * torch.linspace(0.25, 2, 8)))


def test_a_blob_lands_on_the_pixel_that_geometry_names():
    vector = Vector("mira", "geometry")
    renderer = renderer_of(vector, {name: vector[f"param/{name}"] for name in vector.names("param/")})
    check_views(vector, views := render(renderer, vector["planes"], vector))
    for view, (row, column) in enumerate(vector["row_col"].tolist()):
        assert views.opacity[0, view].argmax() == 16 * row + column
        assert abs(views.depth[0, view, 0, row, column] - vector["distance"][view]) < 0.1
    whole, part, _ = vector.arrays["render_cameras"][0]
    np.testing.assert_allclose(cameras.cropped(whole, vector.config["crop_xywh"]), part, atol=1e-6)


def test_the_cameras_and_the_mesh_of_inference():
    vector = Vector("mira", "inference")
    front = cameras.cameras_of(cameras.looking_at_origin([[0, -2, 0]]), 0.75, 0.5)
    vector.check("source_camera", cameras.as_source(front))
    vector.check("turntable_cameras", cameras.cameras_of(cameras.turntable_poses(160), 0.75, 0.5))
    renderer = renderer_of(vector).requires_grad_(False)
    vector.check("grid_sigma", (densities := renderer.density_grid(vector["planes"], 9))[..., None])
    mesh = surface(renderer, vector["planes"], densities[0].numpy(), 3.0)
    _, nearest = KDTree(mesh.vertices).query(vector.arrays["mesh_vertices"])
    assert len(set(nearest)) == len(mesh.vertices)
    vector.check("mesh_vertices", mesh.vertices[nearest])
    assert np.abs(mesh.visual.vertex_colors[nearest, :3].astype(int) - vector.arrays["mesh_colors_u8"]).max() <= 1


def test_real_camera_files_agree_with_their_silhouettes_only_when_inverted():
    path = TEST_FILES / "reference/vectors/mira/camera_files.npz"
    if not path.exists():
        pytest.skip("needs the original's camera files in the folder that GENK8S_TEST_FILES names")
    files = np.load(path)
    stored = np.concatenate([files["stored"], np.tile([[[0, 0, 0, 1]]], (4, 1, 1))], 1)
    right, wrong = (cameras.cameras_of(poses, 35 / 32, 0.5) for poses in (np.linalg.inv(stored), stored))
    hits = cameras.limits_of(*cameras.rays_of(torch.from_numpy(right), 64), 0.5)[1].view(4, 64, 64).numpy() > 0
    silhouettes = files["silhouette"] > 0
    assert ((hits & silhouettes).sum((1, 2)) / (hits | silhouettes).sum((1, 2))).min() >= 0.99
    assert agreement(silhouettes, right, 1) > 0.97
    assert agreement(silhouettes, wrong, 1) < 0.3


def test_three_clipped_steps_of_8_bit_adam():
    vector = Vector("mira", "optimizer")
    model = nn.ModuleDict({"proj": nn.Linear(5, 4), "norm": nn.LayerNorm(4)})
    model.load_state_dict(vector.weights())
    updater = configured_updater(
        model,
        lambda name, _: "bias" not in name,
        FAMILY.resolve("base", None, ["optim.weight_decay=0.5", "optim.lr=0.01"]),
    )
    norms = []
    for step in range(3):
        for name, parameter in model.named_parameters():
            parameter.grad = vector[f"grad/{name}"][step].clone()
        norms.append(updater.apply(step, 1.0))
    vector.check("grad_norm_total", torch.stack(norms))
    for name, parameter in model.named_parameters():
        vector.check(f"after/{name}", parameter)


def test_the_cosine_advances_with_every_step():
    config = FAMILY.resolve("base")
    Vector("mira", "schedule").check(
        "lr_by_step", [config.optim.lr * lr_factor(config.schedule, step, 40, config.optim.lr) for step in range(40)]
    )


@pytest.mark.parametrize(("preset", "count"), [("base", 139_941_396), ("small", 253_720)])
def test_the_presets_have_the_originals_tensors(preset, count):
    with torch.device("meta"):
        tensors = Reconstructor(FAMILY.resolve(preset), types.SimpleNamespace(token_dim=768)).state_dict()
    assert sum(tensor.numel() for tensor in tensors.values()) == count
    if preset == "base":
        assert shapes_of(tensors) == {k: v for k, v in shapes_file("mira", "base").items() if ".encoder." not in k}
