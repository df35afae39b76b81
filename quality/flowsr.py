"""The demo beats bicubic, its student follows it in one step, and `realsr` pays on noisy, compressed photographs.

The demos' settings were chosen on their three held-out photographs. These four played no part in that, nor in training.
"""

import numpy as np
from PIL import Image

from genk8s_trainers.families.flowsr.datasets import bundled_photos
from quality.bar import Bar, scores_of, trained
from tests.support.programs import genk8s

SCORED_PHOTOS = {"skimage": ("data/coins.png", "data/gravel.png", "data/hubble_deep_field.jpg", "data/retina.jpg")}
SCALE, SIDE = 4, 512
NOISE, QUALITY = 20, 60


def psnr(image, original):
    return 10 * np.log10(255**2 / np.square(np.asarray(image, float) - np.asarray(original)).mean())


def write_photos(folder, photos=SCORED_PHOTOS):
    """The originals, their bicubic reductions by Pillow, and those with Gaussian noise, saved as JPEG."""
    rng = np.random.default_rng(0)
    for kind in ("sharp", "small", "spoilt"):
        (folder / kind).mkdir()
    for number, pixels in enumerate(bundled_photos(photos)):
        (photo := Image.fromarray(pixels)).thumbnail((SIDE, SIDE), Image.Resampling.LANCZOS)
        size = photo.width // SCALE, photo.height // SCALE
        (sharp := photo.crop((0, 0, size[0] * SCALE, size[1] * SCALE))).save(folder / f"sharp/{number}.png")
        (small := sharp.resize(size, Image.Resampling.BICUBIC)).save(folder / f"small/{number}.png")
        noisy = rng.normal(np.asarray(small), NOISE).round().clip(0, 255).astype(np.uint8)
        Image.fromarray(noisy).save(folder / f"spoilt/{number}.jpg", quality=QUALITY)


def psnrs(folder, kind, run=None):
    """For each photograph, of the run's result or else of Pillow's bicubic."""
    originals = [Image.open(file) for file in sorted(folder.glob("sharp/*"))]
    if run is None:
        files = zip(sorted(folder.glob(f"{kind}/*")), originals, strict=True)
        results = [Image.open(file).resize(original.size, Image.Resampling.BICUBIC) for file, original in files]
    else:
        genk8s("sample", run, "--input", folder / kind, "--out", out := folder / f"{run.name}-{kind}")
        results = map(Image.open, sorted(out.glob(f"*_x{SCALE}.png")))
    return np.array([psnr(result, original) for result, original in zip(results, originals, strict=True)])


def judge(folder):
    write_photos(folder)
    run, sharp = trained("flowsr", folder / "run"), f"data.val_path={folder / 'sharp'}"
    gains = psnrs(folder, "small", run) - psnrs(folder, "small")
    yield Bar(f"least dB over bicubic on a whole photograph, of {gains.round(2)}", gains.min(), at_least=0.1)
    scores = scores_of(run, sharp)
    yield Bar("dB over bicubic by `eval`", scores["psnr"] - scores["psnr_bicubic"], at_least=0.5)
    yield Bar("SSIM over bicubic by `eval`", scores["ssim"] - scores["ssim_bicubic"], at_least=0.005)

    student = trained("flowsr", folder / "student", f"distill.teacher={run}", preset="demo_student")
    scores = scores_of(student, sharp)
    ours, one_step = scores["teacher_distance"], scores["teacher_distance_n1"]
    what = f"the student's distance to the teacher's solution, over one step's ({ours:.4f}, {one_step:.4f})"
    yield Bar(what, ours / one_step, at_most=0.5)

    ours = psnrs(folder, "spoilt", trained("flowsr", folder / "realsr", preset="demo_realsr")).mean()
    for name, other in (("bicubic", None), ("the demo", run)):
        theirs = psnrs(folder, "spoilt", other).mean()
        yield Bar(
            f"dB of realsr over {name} on noisy JPEG files ({ours:.2f}, {theirs:.2f})", ours - theirs, at_least=0.1
        )
