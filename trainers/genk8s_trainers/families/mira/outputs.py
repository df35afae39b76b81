"""The files that show a reconstruction: grids of views, turntable videos and meshes."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from genk8s_trainers.data.images import Pixels
from genk8s_trainers.engine.task import Batch, File
from genk8s_trainers.families.mira.cameras import cameras_of, turntable_poses
from genk8s_trainers.families.mira.config import MiraConfig
from genk8s_trainers.families.mira.model import Reconstructor
from genk8s_trainers.families.mira.renderer import Views
from genk8s_trainers.families.mira.videos import gif, mp4
from genk8s_trainers.utils.extras import needing_extra
from genk8s_trainers.viz.images import grid, png

log = logging.getLogger(__name__)

_VIDEOS = {"mp4": mp4, "gif": gif}
_PREVIEW_VIEWS, _PREVIEW_FRAMES, _PREVIEW_TURNTABLES = 2, 12, 4
_FRAMES_AT_ONCE, _FRAMES_IN_GRID = 8, 4


def preview_files(model: Reconstructor, batch: Batch, config: MiraConfig) -> Iterator[File]:
    """Show true and predicted views, and turntables. The targets in `batch` must be uncropped."""
    size, tiles, turntables = config.render.size, [], list[Pixels]()
    shown = min(_PREVIEW_VIEWS, batch["cameras"].shape[1])
    for number in range(len(batch["source"])):
        one = {name: tensor[number : number + 1] for name, tensor in batch.items()}
        planes, cameras = model.planes(one["source"], one["source_camera"]), one["cameras"][:, :shown]
        views = model.renderer(planes, cameras, size)
        tiles.append(_enlarged(one["source"][0], size))
        truths, depths = one["targets"][0, :shown, ..., :3].cpu().numpy(), _depths(views, cameras, config.model.extent)
        tiles += [tile for trio in zip(truths, _pixels(views.rgb[0]), depths, strict=True) for tile in trio]
        if number < _PREVIEW_TURNTABLES:
            turntables.append(_turntable(model, planes, config, _PREVIEW_FRAMES, size))
    labels = ["input", *["true", "predicted", "depth"] * shown]
    yield "views.png", png(grid(tiles, labels * len(batch["source"]), len(labels)))
    yield "turntable.gif", gif(np.concatenate(turntables, 2))


def object_files(name: str, model: Reconstructor, source: Tensor, camera: Tensor, config: MiraConfig) -> Iterator[File]:
    """All that `sample` writes for one input image."""
    settings, size = config.sample, config.sample.size or config.render.size
    planes = model.planes(source[None].to(model.device), camera[None].to(model.device))
    videos = [kind for kind in _VIDEOS if kind in settings.formats]
    frames = _turntable(model, planes, config, settings.frames if videos else _FRAMES_IN_GRID, size)
    tiles = [_enlarged(source, size), *frames[np.arange(_FRAMES_IN_GRID) * len(frames) // _FRAMES_IN_GRID]]
    yield f"{name}-views.png", png(grid(tiles, ["input", "front", "right", "back", "left"], len(tiles)))
    for kind in videos:
        yield f"{name}-turntable.{kind}", _VIDEOS[kind](frames)
    if meshes := [kind for kind in ("ply", "glb") if kind in settings.formats]:
        with needing_extra("mira"):
            from genk8s_trainers.families.mira.surface import closed, mesh_file, surface

        densities = closed(model.renderer.density_grid(planes, settings.mesh_size)[0].cpu().numpy())
        if not densities.max() > settings.mesh_threshold:
            message = (
                "Object %s has no mesh: its density peaks at %.3g. Train longer, or lower sample.mesh_threshold=%g."
            )
            log.warning(message, name, densities.max(), settings.mesh_threshold)
            return
        mesh = surface(model.renderer, planes, densities, settings.mesh_threshold)
        for kind in meshes:
            yield f"{name}-mesh.{kind}", mesh_file(mesh, kind)


def _turntable(model: Reconstructor, planes: Tensor, config: MiraConfig, frames: int, size: int) -> Pixels:
    cameras = cameras_of(turntable_poses(frames), config.data.focal_length, config.data.principal_point)
    parts = torch.from_numpy(cameras).to(planes.device).split(_FRAMES_AT_ONCE)
    return np.concatenate([_pixels(model.renderer(planes, part[None], size).rgb[0]) for part in parts])


def _depths(views: Views, cameras: Tensor, extent: float) -> Pixels:
    """Draw depth maps in which near surfaces are dark and empty space is white."""
    distances = cameras[0, :, :16].view(-1, 4, 4)[:, :3, 3].norm(dim=1).view(-1, 1, 1, 1)
    shades = (0.6 + 0.6 * (views.depth[0] - distances) / extent).clamp(0, 0.9)
    return _pixels((1 + views.opacity[0] * (shades - 1)).expand(-1, 3, -1, -1))


def _pixels(images: Tensor) -> Pixels:
    return (images.clamp(0, 1) * 255).round().byte().movedim(-3, -1).contiguous().cpu().numpy()


def _enlarged(source: Tensor, size: int) -> Pixels:
    return np.asarray(Image.fromarray(source.cpu().numpy()).resize((size, size), Image.Resampling.BILINEAR))
