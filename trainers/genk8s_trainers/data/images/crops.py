"""Square crops of images, as ADM and LlamaGen take them."""

import numpy as np
from PIL import Image

from genk8s_trainers.data.images import Pixels


def center_crop(image: Image.Image, size: int) -> Pixels:
    """Resize the short side to `size`, and cut out the middle."""
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    width, height = round(image.width * scale), round(image.height * scale)
    left, top = (width - size) // 2, (height - size) // 2
    return np.array(image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + size, top + size)))


def mirrored_pair(image: Image.Image, size: int) -> Pixels:
    middle = center_crop(image, size)
    return np.stack([middle, middle[:, ::-1]])


def ten_crop(image: Image.Image, size: int, enlarge: float) -> Pixels:
    """The corners and the middle of a larger crop, and of its mirror image."""
    larger = center_crop(image, int(size * enlarge))
    margin = len(larger) - size
    offsets = [(0, 0), (0, margin), (margin, 0), (margin, margin), (round(margin / 2), round(margin / 2))]
    return np.stack([view[y : y + size, x : x + size] for view in (larger, larger[:, ::-1]) for y, x in offsets])


def random_crop(image: Image.Image, size: int, enlarge: float, rng: np.random.Generator) -> Pixels:
    """A window of the image with its short side at 1 to `enlarge` times `size`, mirrored half of the time."""
    window = min(image.size) / rng.uniform(1, enlarge)
    left, top = (rng.uniform(0, side - window) for side in image.size)
    box = left, top, min(left + window, image.width), min(top + window, image.height)
    pixels = np.asarray(image.resize((size, size), Image.Resampling.BICUBIC, box))
    return pixels[:, ::-1] if rng.random() < 0.5 else pixels
