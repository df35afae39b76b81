"""Decoding users' images to plain RGB."""

import io
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from genk8s_trainers.data.files import BrokenItem

Pixels = NDArray[np.uint8]
T = TypeVar("T")

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
)
MAX_PIXELS = 80_000_000
MAX_ASPECT = 100
# Pillow picks a reader by content, not by extension. Only these are allowed, as some others run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_TEXTURE_FORMATS = (*_FORMATS, "MPO", "TGA")

# `MAX_PIXELS` is below Pillow's own limit, and an image over it is reported as a broken item.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(content: bytes, may_be_thin: bool = False) -> Image.Image:
    """An upright 8-bit RGB image, with transparency shown on white. Raises `BrokenItem`."""
    return _decode(content, _to_rgb, may_be_thin)


def decode_with_alpha(content: bytes) -> tuple[Image.Image, Image.Image | None]:
    """Like `decode_image`, but also return the 8-bit alpha channel, or None if the image is fully opaque."""
    return _decode(content, lambda image: (_to_rgb(image), _alpha_of(image)))


def decode_texture(content: bytes) -> Image.Image:
    return _decode(content, lambda image: image, may_be_thin=True, formats=_TEXTURE_FORMATS)


def texture_colours(image: Image.Image) -> Image.Image:
    """8-bit RGB of an image that a mesh's reader has opened. Its alpha is dropped, as it often is not opacity."""
    if image.format not in (None, *_TEXTURE_FORMATS) or image.width * image.height > MAX_PIXELS:
        raise BrokenItem(f"it has a texture in {image.format} of {image.width}x{image.height}; use a smaller PNG")
    return _to_rgb(image) if image.mode == "F" or image.mode.startswith("I") else image.convert("RGB")


def _decode(
    content: bytes, convert: Callable[[Image.Image], T], may_be_thin: bool = False, formats: Sequence[str] = _FORMATS
) -> T:
    Image.init()
    too_large = BrokenItem(f"it has over {MAX_PIXELS // 10**6} million pixels")
    try:
        image = Image.open(io.BytesIO(content), formats=[name for name in formats if name in Image.OPEN])
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        if max(image.size) > MAX_ASPECT * min(image.size) and not may_be_thin:
            # Enlarging its short side to a crop would pass the pixel limit.
            raise BrokenItem(f"it is over {MAX_ASPECT} times as long as it is wide")
        image.load()
        return convert(_upright(image))
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BrokenItem("it is not an image" if content else "it is empty") from None
    except (BrokenItem, MemoryError):
        raise
    except Exception as error:
        # Pillow's readers raise nearly every type on damaged files.
        raise BrokenItem(f"it is damaged ({str(error)[:100]})") from None


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:
        # A damaged EXIF block is no reason to skip the image, which any viewer would show.
        return image


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        # Pillow would clip these at 255, not scale them.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if values.max() <= top), 65535)
        if (clear := image.info.get("transparency")) is not None:
            values[values == clear] = white
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _alpha_of(image: Image.Image) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I"):
        alpha = Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L")
    else:
        alpha = image.convert("RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha
