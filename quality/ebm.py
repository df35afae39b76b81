"""The demo's product of two 2D densities, a small image model's product of two labels, and an upsampler."""

import numpy as np
from PIL import Image

from genk8s_trainers.families.ebm import FAMILY
from genk8s_trainers.families.ebm.datasets import ImageData
from genk8s_trainers.families.ebm.shapes import BACKGROUND, NAMES, scenes
from quality.bar import Bar, trained
from tests.families.ebm.cases import product_hits
from tests.support.programs import genk8s

IMAGES = 48
PAIR = "red", "triangle"


def points(run, out, sampler):
    genk8s("sample", run, "--count", 1000, "--out", out, f"sample.sampler={sampler}", "sample.plot_points=0")
    return np.loadtxt(out / "points.csv", delimiter=",", skiprows=1)


def judge_images(run, out, labels, *settings):
    """The share whose nearest training image has both of `PAIR`, and the median distance to it over a blank one's."""
    genk8s("sample", run, "--count", IMAGES, "--out", out, f"sample.labels={','.join(labels)}", *settings)
    drawn = np.stack([np.asarray(Image.open(file), np.float32) for file in sorted(out.glob("0*.png"))])
    pixels, traits = scenes(drawn.shape[1])
    *gaps, blank = (np.sqrt(np.square(pixels - each).mean((1, 2, 3))) for each in (*drawn, np.float32(BACKGROUND)))
    gaps = np.stack(gaps)
    has_both = (traits[gaps.argmin(1)] == [NAMES.index(name) for name in PAIR]).all(1)
    return has_both.mean(), np.median(gaps.min(1)) / blank.min()


def gain_over_bicubic(run, folder):
    held_out = ImageData(FAMILY.resolve("shapes_upsampler")).held_out
    originals = held_out.batch(np.arange(len(held_out)), None)["pixels"].numpy()
    (folder / "small").mkdir()
    for number, pixels in enumerate(originals):
        Image.fromarray(pixels).resize((12, 12), Image.Resampling.BICUBIC).save(folder / f"small/{number:03}.png")
    genk8s("sample", run, "--input", folder / "small", "--out", folder / "large")
    plain = [Image.open(file).resize((24, 24), Image.Resampling.BICUBIC) for file in sorted(folder.glob("small/*"))]
    ours = [Image.open(file) for file in sorted(folder.glob("large/*_x2.png"))]
    errors = [np.square(np.array(images, float) - originals).mean() for images in (plain, ours)]
    return 10 * np.log10(errors[0] / errors[1])


def judge(folder):
    run = trained("ebm", folder / "run")
    reverse, hmc = (points(run, folder / sampler, sampler) for sampler in ("reverse", "hmc"))
    hits = product_hits(reverse), product_hits(hmc)
    yield Bar(f"HMC's hits over reverse diffusion's ({hits[1]:.3f}, {hits[0]:.3f})", hits[1] - hits[0], at_least=0.1)
    yield Bar("share of HMC's points in the upper mode", (hmc[:, 1] > 0).mean(), at_least=0.35, at_most=0.65)

    shapes = trained("ebm", folder / "shapes", preset="shapes")
    share, distance = judge_images(shapes, folder / "both", PAIR, "sample.sampler=hmc")
    yield Bar("red triangles from the product of red and triangle", share, at_least=0.85)
    yield Bar("their distance to the nearest training image, over a blank image's", distance, at_most=0.5)
    for label in PAIR:
        # A third by chance. A model that drew red triangles whatever it was told would pass the above.
        yield Bar(f"red triangles from {label} alone", judge_images(shapes, folder / label, [label])[0], at_most=0.6)

    upsampler = trained("ebm", folder / "upsampler", preset="shapes_upsampler")
    yield Bar("dB of the upsampler over bicubic, on held-out shapes", gain_over_bicubic(upsampler, folder), at_least=0)
    genk8s("sample", upsampler, "--input", folder / "both", "--out", folder / "both-larger")
