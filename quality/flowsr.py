"""Whole photographs that the demo never saw are shrunk by Pillow, and `sample --input` must beat Pillow's bicubic."""

import json

import numpy as np
from PIL import Image

from genk8s_trainers.families.flowsr.datasets import HELD_OUT_PHOTOS, bundled_photos
from quality.bar import Bar
from tests.support.programs import genk8s

SCALE = 4


def psnr(image, original):
    return 10 * np.log10(255**2 / np.square(np.asarray(image, float) - np.asarray(original)).mean())


def judge(run, folder):
    (folder / "small").mkdir()
    originals = []
    for number, pixels in enumerate(bundled_photos(HELD_OUT_PHOTOS)):
        height, width = (side // SCALE for side in pixels.shape[:2])
        originals.append(Image.fromarray(pixels[: height * SCALE, : width * SCALE]))
        originals[-1].resize((width, height), Image.Resampling.BICUBIC).save(folder / f"small/{number}.png")
    genk8s("sample", run, "--input", folder / "small", "--out", folder / "large")
    for number, original in enumerate(originals):
        ours = psnr(Image.open(folder / f"large/{number}_x{SCALE}.png"), original)
        plain = psnr(
            Image.open(folder / f"small/{number}.png").resize(original.size, Image.Resampling.BICUBIC), original
        )
        yield Bar(f"dB over bicubic on photograph {number} ({ours:.2f} for {plain:.2f})", ours - plain, at_least=0.1)
    scores = json.loads(genk8s("eval", run, "--json").stdout)["scores"]
    yield Bar("dB over bicubic by `eval`", scores["psnr"] - scores["psnr_bicubic"], at_least=0.5)
    yield Bar("SSIM over bicubic by `eval`", scores["ssim"] - scores["ssim_bicubic"], at_least=0.005)
