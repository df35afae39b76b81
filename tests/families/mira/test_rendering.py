"""What the original's renderer gets wrong, and the meshes and videos that are made from ours."""

import io

import av
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

from genk8s_trainers.families.mira.cameras import cameras_of, looking_at_origin, rays_of
from genk8s_trainers.families.mira.renderer import Renderer
from genk8s_trainers.families.mira.surface import closed, mesh_file, surface
from genk8s_trainers.families.mira.videos import gif, mp4
from tests.families.mira.parts import tiny


def filled(raw_density, *overrides):
    """A renderer whose whole cube has one density, and planes for it."""
    config = tiny(*overrides)
    renderer = Renderer(config.model, config.render).eval()
    renderer.decoder.net[6].bias.data[0] = raw_density
    return renderer, torch.zeros(1, 3, 4, 4, 4, requires_grad=True)


def cameras_at(*positions):
    return torch.from_numpy(cameras_of(looking_at_origin(positions), 1.0, 0.5))[None]


def test_matter_behind_the_camera_is_not_drawn():
    renderer, planes = filled(1, "render.samples_per_ray=256")
    inside = renderer(planes, cameras_at([0, -0.2, 0]), 1)
    assert inside.opacity.item() == pytest.approx(1 - 2**-0.8, abs=0.01)
    away = cameras_at([0, -2, 0])
    away[..., 7] = 2
    assert renderer(planes, away, 3).rgb.eq(1).all()


@pytest.mark.parametrize("raw_density", [-200, -60, 0, 1e4])
def test_depth_and_its_gradient_are_finite_for_empty_and_solid_cubes(raw_density):
    renderer, planes = filled(raw_density)
    views = renderer(planes, cameras_at([0, -3, 0]), 6)
    sum(part.sum() for part in views).backward()
    assert views.depth.isfinite().all()
    assert all(parameter.grad.isfinite().all() for parameter in renderer.parameters())


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
def test_rays_and_the_march_stay_in_float32(precision):
    (renderer, planes), cameras = filled(2), cameras_at([1.3, -1.7, 0.9])
    with torch.autocast("cpu", precision):
        rays, views = rays_of(cameras, 8), renderer(planes, cameras, 8)
    torch.testing.assert_close(rays, rays_of(cameras, 8), rtol=0, atol=0)
    torch.testing.assert_close(views.depth, renderer(planes, cameras, 8).depth, rtol=0, atol=0)


def test_chunks_keep_nothing_of_their_points_for_the_gradient():
    def kept(chunk):
        renderer, planes = filled(0, f"render.chunk_points={chunk}")
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            renderer(planes, cameras_at([0, -2, 0]), 16)
        return sum(sizes)

    assert kept(1024) < kept(10**6) / 20


@pytest.mark.parametrize(("kind", "up"), [("ply", 2), ("glb", 1)])
def test_a_mesh_that_touches_the_cube_is_closed_coloured_upright_and_faces_outward(kind, up):
    renderer, planes = filled(0)
    renderer.decoder.net[6].bias.data[1:] = torch.tensor([20, -20, -20])
    densities = np.zeros((13, 13, 13), np.float32)
    densities[5:8, 5:8, 7:] = 6
    with torch.no_grad():
        content = mesh_file(surface(renderer, planes, closed(densities), 3), kind)
    mesh = trimesh.load(io.BytesIO(content), kind, force="mesh")
    assert mesh.is_watertight and mesh.is_winding_consistent
    assert mesh.volume == pytest.approx(0.3 * 0.3 * 0.5, rel=0.2)
    np.testing.assert_allclose(mesh.bounds[:, up], [0.05, 0.55], atol=1e-6)
    assert (mesh.visual.vertex_colors == [255, 0, 0, 255]).all()


def test_videos_of_odd_sides_play_every_frame_in_four_seconds():
    frames = np.broadcast_to(np.arange(0, 240, 30, dtype=np.uint8)[:, None, None, None], (8, 15, 15, 3))
    with av.open(io.BytesIO(mp4(frames))) as video:
        assert video.duration == 4_000_000
        shades = [frame.to_ndarray(format="rgb24").mean() for frame in video.decode()]
    np.testing.assert_allclose(shades, frames[:, 0, 0, 0], atol=3)
    animation = Image.open(io.BytesIO(gif(frames)))
    assert (animation.n_frames, animation.info["duration"]) == (8, 500)
