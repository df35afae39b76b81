"""Real-ESRGAN's degradation (Wang et al., arXiv:2107.10833), with the ranges that OFTSR uses.

Images are floats [3, height, width] in [0, 1]. Each draws its own kernels, sizes and branches, so the original's pool
for mixing batches is not needed.
"""

import functools
import io
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, JpegImagePlugin
from scipy import fft, signal, special

from genk8s_trainers.data.images import Pixels

Array = NDArray[np.floating]

_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])


class _Pass(NamedTuple):
    largest_kernel: int
    widest_blur: float
    up_down_keep: tuple[float, float, float]
    smallest_factor: float
    largest_factor: float
    most_gaussian_noise: float
    most_poisson_noise: float


_FIRST = _Pass(19, 3.0, (0.2, 0.7, 0.1), 0.15, 1.5, 30 / 255, 3.0)
_SECOND = _Pass(13, 1.5, (0.3, 0.4, 0.3), 0.3, 1.2, 25 / 255, 2.5)


def degraded(pixels: Pixels, rng: Generator, scale: int) -> Pixels:
    """The small image. Sides that are no multiple of `scale` are first padded to one."""
    whole = np.pad(pixels, [(0, -pixels.shape[0] % scale), (0, -pixels.shape[1] % scale), (0, 0)], "edge")
    sides = np.array(whole.shape[:2])
    image = blurred(whole.transpose(2, 0, 1) / 255, _random_kernel(_FIRST, rng))
    image = _compressed(_resized_and_noisy(image, sides, _FIRST, rng), rng)
    if rng.random() < 0.5:
        image = blurred(image, _random_kernel(_SECOND, rng)) if rng.random() < 0.8 else image
        image = _resized_and_noisy(image, sides / scale, _SECOND, rng)

    def ringing(image: Array) -> Array:
        image, size = _resized(image, sides // scale, rng), _odd_size(_SECOND, rng)
        return blurred(image, sinc_kernel(size, rng.uniform(math.pi / 3, math.pi))) if rng.random() < 0.8 else image

    endings: list[Callable[[Array], Array]] = [ringing, functools.partial(_compressed, rng=rng)]
    for number in rng.permutation(2):
        image = endings[number](image)
    return np.ascontiguousarray(np.rint(255 * image.clip(0, 1)).transpose(1, 2, 0), np.uint8)


def blur_kernel(
    size: int, sigmas: tuple[float, float], angle: float, beta: float = 1, is_plateau: bool = False
) -> Array:
    """A Gaussian, which `beta` generalises, or a plateau."""
    rows, columns = np.indices((size, size)) - size // 2
    cos, sin = math.cos(angle), math.sin(angle)
    power = (((cos * columns + sin * rows) / sigmas[0]) ** 2 + ((cos * rows - sin * columns) / sigmas[1]) ** 2) ** beta
    kernel = 1 / (1 + power) if is_plateau else np.exp(-power / 2)
    return np.asarray(kernel / kernel.sum())


def sinc_kernel(size: int, cutoff: float) -> Array:
    """An ideal low-pass filter, which makes edges ring."""
    angles = cutoff * np.hypot(*(np.indices((size, size)) - size // 2))
    kernel = np.divide(special.j1(angles), angles, out=np.full_like(angles, 0.5), where=angles > 0)
    return np.asarray(kernel / kernel.sum())


def blurred(image: Array, kernel: Array) -> Array:
    # Every kernel is the same when turned by half a turn, so this convolution is also the correlation.
    reach = (len(kernel) // 2,) * 2
    return np.asarray(
        signal.fftconvolve(np.pad(image, [(0, 0), reach, reach], "reflect"), kernel[None], "valid", (1, 2))
    )


def jpeg(image: Array, quality: float) -> Array:
    """JPEG's losses as the original computes them: at any fractional quality, and with transposed tables."""
    height, width = image.shape[1:]
    padded = np.pad(255 * image, [(0, 0), (0, -height % 16), (0, -width % 16)])
    luma, *chromas = np.einsum("ij,jhw->ihw", _YCBCR, padded)
    luma_steps, chroma_steps = _standard_tables() * (50 / quality if quality < 50 else 2 - quality / 50)
    halves = (chroma.reshape(len(chroma) // 2, 2, -1, 2).mean((1, 3)) for chroma in chromas)
    planes = [_quantised(luma - 128, luma_steps) + 128]
    planes += [_quantised(half, chroma_steps).repeat(2, 0).repeat(2, 1) for half in halves]
    return np.asarray(np.einsum("ij,jhw->ihw", np.linalg.inv(_YCBCR), planes).clip(0, 255)[:, :height, :width] / 255)


def _compressed(image: Array, rng: Generator) -> Array:
    # A real encoder repeats the edges, where the original pads with black. On small crops that is most of the image.
    height, width = image.shape[1:]
    whole = np.pad(image.clip(0, 1), [(0, 0), (0, -height % 16), (0, -width % 16)], "edge")
    return jpeg(whole, rng.uniform(30, 95))[:, :height, :width]


def _quantised(plane: Array, steps: Array) -> Array:
    waves = fft.dctn(plane.reshape(len(plane) // 8, 8, -1, 8), axes=(1, 3), norm="ortho")
    rounded = np.rint(waves / steps[:, None]) * steps[:, None]
    return np.asarray(fft.idctn(rounded, axes=(1, 3), norm="ortho").reshape(plane.shape))


@functools.cache
def _standard_tables() -> Array:
    """At quality 50, a JPEG file holds the standard's own tables."""
    Image.new("RGB", (1, 1)).save(file := io.BytesIO(), "JPEG", quality=50)
    tables = JpegImagePlugin.JpegImageFile(io.BytesIO(file.getvalue())).quantization
    return np.array([tables[0], tables[1]], float).reshape(2, 8, 8).transpose(0, 2, 1)


def _odd_size(ranges: _Pass, rng: Generator) -> int:
    return int(rng.choice(range(3, ranges.largest_kernel + 1, 2)))


def _random_kernel(ranges: _Pass, rng: Generator) -> Array:
    size = _odd_size(ranges, rng)
    if rng.random() < 0.1:
        return sinc_kernel(size, rng.uniform(math.pi / (3 if size < 13 else 5), math.pi))
    shape, is_round = divmod(rng.choice(6, p=[0.25, 0.45, 0.03, 0.12, 0.03, 0.12]), 2)
    across, down = rng.uniform(0.2, ranges.widest_blur, 2)
    # Half of the generalised Gaussians and of the plateaus fall off more steeply than the plain shape.
    steep, flat = [(1, 1), (4, 0.5), (2, 1)][shape]
    beta = rng.uniform(1, steep) if rng.random() < 0.5 else rng.uniform(flat, 1)
    return blur_kernel(size, (across, across if is_round else down), rng.uniform(-math.pi, math.pi), beta, shape == 2)


def _resized(image: Array, sides: NDArray[np.number], rng: Generator) -> Array:
    size, mode = [max(1, int(side)) for side in sides], str(rng.choice(["area", "bilinear", "bicubic"]))
    return F.interpolate(torch.from_numpy(image)[None], size, mode=mode)[0].numpy()


def _resized_and_noisy(image: Array, sides: NDArray[np.number], ranges: _Pass, rng: Generator) -> Array:
    factors = [rng.uniform(1, ranges.largest_factor), rng.uniform(ranges.smallest_factor, 1), 1]
    image = _resized(image, sides * rng.choice(factors, p=ranges.up_down_keep), rng)
    noised = np.einsum("j,jhw->hw", _YCBCR[0], image)[None] if rng.random() < 0.4 else image
    if rng.random() < 0.5:
        noise = rng.normal(0, rng.uniform(1 / 255, ranges.most_gaussian_noise), noised.shape)
    else:
        rounded = np.rint(255 * noised.clip(0, 1)) / 255
        photons = 2 ** math.ceil(math.log2(len(np.unique(rounded))))
        noise = rng.uniform(0.05, ranges.most_poisson_noise) * (rng.poisson(rounded * photons) / photons - rounded)
    return np.asarray((image + noise).clip(0, 1))
