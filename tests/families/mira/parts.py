"""Settings, a small CLIP, and objects as the original stores them."""

import json

import numpy as np
import torch
from PIL import Image

from genk8s_trainers.data import PreparedData, Source
from genk8s_trainers.families.mira import FAMILY
from genk8s_trainers.families.mira.cameras import random_poses
from genk8s_trainers.families.mira.meshes import read_mesh
from tests.families.using import command

FOCAL_LENGTH = 35 / 32
BALL, RADIUS, RED = np.array([0.2, -0.1, 0.15]), 0.3, (200, 30, 20)


def tiny(*overrides):
    return FAMILY.resolve("tiny", None, overrides)


def prepare(source, out, *overrides):
    settings = "data.held_out=0", "data.image_size=32", "data.max_broken=0.99"
    command("prepare", "mira", source, "--out", out, "--preset", "tiny", *settings, *overrides)
    return PreparedData(str(out))


def broken(out):
    return {item["name"]: item["reason"] for item in json.loads((out / "broken.json").read_text())["broken"]}


def ball_silhouette(pose, size):
    """By the textbook, with none of the family's code."""
    across, down = np.meshgrid(*[((np.arange(size) + 0.5) / size - 0.5) / FOCAL_LENGTH] * 2)
    rays = np.dstack([across, -down, -np.ones_like(down)]) @ pose[:3, :3].T
    return np.linalg.norm(np.cross(BALL - pose[:3, 3], rays), axis=2) < RADIUS * np.linalg.norm(rays, axis=2)


def write_object(folder, views=4, stored=np.linalg.inv, size=64):
    """A ball off the centre, on transparent black. Returns the poses."""
    folder.mkdir(parents=True)
    poses = random_poses(views, (1.5, 3), np.random.default_rng(1))
    for number, pose in enumerate(poses):
        pixels = np.where(ball_silhouette(pose, size)[..., None], [*RED, 255], 0).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{number:03}.png")
        np.save(folder / f"{number:03}.npy", stored(pose)[:3])
    (folder / "metadata.json").write_text("{}")
    return poses


def write_clip(folder):
    """CLIP's own classes with made-up weights."""
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.CLIPConfig(
        text_config=sizes | {"vocab_size": 8}, vision_config=sizes | {"image_size": 16, "patch_size": 4}
    )
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(folder)
    return folder


def parts_of(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    listed = {file.name: file for file in Source(str(folder)).files((), list)}
    return read_mesh(listed[next(iter(files))], listed, "z")


def colour_of(part):
    return part.colours_at(np.array([0]), np.full((1, 3), 1 / 3))[0].round().tolist()
