"""The demo, trained on crops of eight photographs, uses its codes and is no worse than without re-seeding.

Re-seeding's one setting was not tuned. The PSNR is also compared on crops of photographs that training never saw.
"""

import numpy as np
from PIL import Image

from benchmarks.photographs import cut_photographs
from genk8s_trainers.data.images.crops import random_crop
from genk8s_trainers.families.flowsr.datasets import bundled_photos
from quality.bar import Bar, scores_of, trained
from tests.support.programs import genk8s

UNSEEN = {"skimage": ("data/ihc.png", "data/retina.jpg", "data/camera.png", "data/coins.png")}


def psnr_of_unseen(run, folder):
    genk8s("sample", run, "--input", folder / "unseen", "--count", 400, "--out", out := folder / f"{run.name}-unseen")
    pairs = zip(sorted((folder / "unseen").iterdir()), sorted(out.glob("[0-9]*.png")), strict=True)
    errors = [np.square(np.asarray(Image.open(one), float) - Image.open(other)).mean() for one, other in pairs]
    return float(np.mean(10 * np.log10(255**2 / np.array(errors))))


def judge(folder):
    cut_photographs(folder / "photos")
    (folder / "unseen").mkdir()
    rng, photos = np.random.default_rng(0), [Image.fromarray(pixels) for pixels in bundled_photos(UNSEEN)]
    for number in range(400):
        Image.fromarray(random_crop(photos[number % len(photos)], 32, 2.5, rng)).save(
            folder / f"unseen/{number:03}.png"
        )
    data, scoring = (f"data.path={folder / 'photos'}", "data.held_out=0.1"), ("eval.count=256", "eval.resolution=112")
    runs = trained("vq", folder / "run", *data), trained("vq", folder / "plain", *data, "reseed.enabled=false")
    ours, plain = (scores_of(run, *scoring) for run in runs)
    yield Bar(
        f"share of the codes in use ({plain['codebook_usage']:.3f} without)", ours["codebook_usage"], at_least=0.9
    )
    yield Bar("PSNR of held-out crops, in dB", ours["psnr"], at_least=max(23, plain["psnr"]))
    yield Bar("PSNR of other photographs", psnr_of_unseen(runs[0], folder), at_least=psnr_of_unseen(runs[1], folder))
    print(f"vq: FD-DINOv2 of the reconstructions: {ours['fd_dinov2']:.0f} ({plain['fd_dinov2']:.0f} without)")
