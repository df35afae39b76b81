"""From a folder of photographs to a scored model, with no downloaded weights but the scorer's.

It cuts 600 crops from each of eight photographs, and trains the demos of `vq` and, for 1,000 steps, of RandAR. Scores
are of 256 images, by `facebook/dinov2-small` at 112 pixels. Held-out crops overlap the training ones, so this shows
that the path works, not that the model generalises.
"""

import json

import numpy as np
from PIL import Image

from genk8s_trainers.data.images.builtin import package_folder
from genk8s_trainers.data.images.crops import random_crop
from tests.support.programs import genk8s

CROPS_EACH = 600
SHOWN = ("fd_dinov2", "precision", "recall", "loss", "psnr", "codebook_usage")
SCORING = ("eval.count=256", "eval.resolution=112", "eval.held_out_count=512")


def cut_photographs(folder):
    """One class for each of eight photographs: crops that show from all to 40% of its short side."""
    skimage, sklearn = package_folder("skimage") / "data", package_folder("sklearn") / "datasets"
    photographs = {
        "astronaut": skimage / "astronaut.png",
        "cat": skimage / "chelsea.png",
        "coffee": skimage / "coffee.png",
        "flower": sklearn / "images/flower.jpg",
        "galaxies": skimage / "hubble_deep_field.jpg",
        "motorcycle": skimage / "motorcycle_left.png",
        "rocket": skimage / "rocket.jpg",
        "temple": sklearn / "images/china.jpg",
    }
    rng = np.random.default_rng(0)
    for name, path in photographs.items():
        (folder / name).mkdir(parents=True)
        photograph = Image.open(path).convert("RGB")
        for number in range(CROPS_EACH):
            Image.fromarray(random_crop(photograph, 40, 2.5, rng)).save(folder / name / f"{number:03}.png")


def scores(run, *options):
    found = json.loads(genk8s("eval", run, "--json", *options, *SCORING).stdout)["scores"]
    return ", ".join(f"{name} {found[name]:.4g}" for name in SHOWN if name in found)


def measure(folder):
    photos, vq, codes, run = (folder / name for name in ("photos", "vq", "codes", "randar"))
    cut_photographs(photos)
    genk8s("run", "vq", "--out", vq, f"data.path={photos}", "data.held_out=0.1")
    genk8s("prepare", "randar", photos, "--out", codes, f"tokenizer.path={vq}", "data.held_out=0.1")
    # The first update has the rate 0, so step 1 is the untrained model.
    genk8s("run", "randar", "--out", run, f"data.path={codes}", "train.steps=1000", "checkpoint.keep_steps=1")
    genk8s("sample", run, "--count", 48, "--out", folder / "samples")
    yield "RandAR", scores(run)
    yield "RandAR, untrained", scores(run, "--step", 1)
    yield "The tokenizer's reconstructions", scores(vq)
