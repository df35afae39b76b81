"""New views of held-out objects beside two ways of ignoring the input, and the meshes that `sample` writes."""

import numpy as np
import torch
import trimesh
from PIL import Image

from genk8s_trainers.families.mira.casting import render_mesh
from genk8s_trainers.families.mira.datasets import open_objects
from genk8s_trainers.families.mira.model import as_images
from genk8s_trainers.families.mira.parts import Part
from genk8s_trainers.inference.load import load_trained
from genk8s_trainers.runs import Run
from genk8s_trainers.scoring.fidelity import psnr
from quality.bar import Bar, scores_of, trained
from tests.support.programs import genk8s

MESHES = 8


def blind_scores(loaded, train, batch):
    """The PSNR of the mean training image, and of the model when it is given another object's image."""
    mean = as_images(train.batch(np.arange(len(train)))["targets"][..., :3]).mean((0, 1))
    targets = as_images(batch["targets"][..., :3]).flatten(0, 1)
    swapped = batch | {key: batch[key].roll(1, 0) for key in ("source", "source_camera")}
    with torch.no_grad():
        scores = loaded.task.measure(loaded.model, {key: t.to(loaded.model.device) for key, t in swapped.items()})
    return float(psnr(mean.expand_as(targets), targets, 1).mean()), float(scores["psnr"])


def overlap(mesh, cameras, targets, extent):
    """The IoU of the mesh's silhouettes, drawn by the ray caster, with the true ones."""
    # The ray caster fits what it draws into its own cube. With points at our corners, that only scales the world.
    vertices = np.vstack([mesh.vertices, [[-extent] * 3, [extent] * 3]])
    faces = np.vstack([mesh.faces, [[-2] * 3, [-1] * 3]])
    scaled = cameras.numpy().copy()
    scaled[:, [3, 7, 11]] /= 2 * extent
    views = render_mesh([Part(vertices, faces, np.zeros((len(faces), 3, 3)))], scaled, targets.shape[1])
    ours, theirs = np.stack(views)[..., 3] > 127, targets[..., 3].numpy() > 127
    return (ours & theirs).sum() / (ours | theirs).sum()


def judge(folder):
    scores = scores_of(run := trained("mira", folder / "run"))
    loaded = load_trained(Run(str(run)))
    train, held_out = open_objects(loaded.task.config)
    batch = held_out.batch(np.arange(len(held_out)))
    for name, blind in zip(("the mean image", "another's input"), blind_scores(loaded, train, batch), strict=True):
        yield Bar(f"dB over {name} ({scores['psnr']:.1f} for {blind:.1f})", scores["psnr"] - blind, at_least=2)
    yield Bar(f"silhouette IoU of {len(held_out)} held-out objects", scores["silhouette_iou"], at_least=0.7)

    (folder / "pictures").mkdir()
    for number, source in enumerate(batch["source"][:MESHES]):
        Image.fromarray(source.numpy()).save(folder / f"pictures/{number}.png")
    genk8s("sample", run, "--input", folder / "pictures", "--out", folder / "samples", "sample.formats=[ply]")
    meshes = [trimesh.load(path) for path in sorted(folder.glob("samples/*.ply"))]
    yield Bar(f"meshes that face outward, of {MESHES}", sum(mesh.volume > 0 for mesh in meshes), at_least=MESHES)
    extent = loaded.task.config.model.extent
    overlaps = [overlap(mesh, batch["cameras"][n], batch["targets"][n], extent) for n, mesh in enumerate(meshes)]
    yield Bar("silhouette IoU of those meshes", np.mean(overlaps), at_least=0.7)
