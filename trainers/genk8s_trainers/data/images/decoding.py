"""Decoding users' images to what a viewer shows, in 8-bit sRGB."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data.files import BrokenItem
from genk8s_trainers.data.images.formats import FORMATS, MAX_PIXELS, Deep, deep_grey, read_image
from genk8s_trainers.data.images.profiles import in_srgb
from genk8s_trainers.data.images.value_range import ValueRange

Pixels = NDArray[np.uint8]

_TEXTURE_FORMATS = (*FORMATS, "MPO", "TGA")


def decode_image(content: bytes, may_be_thin: bool = False, value_range: ValueRange | None = None) -> Image.Image:
    """An upright RGB image, with transparency shown on white. Raises `BrokenItem`."""
    return on_white(decode_with_alpha(content, may_be_thin, value_range))


def decode_with_alpha(content: bytes, may_be_thin: bool = False, value_range: ValueRange | None = None) -> Image.Image:
    """Like `decode_image`, but an image that is not fully opaque is RGBA."""
    image = read_image(content, may_be_thin)
    if isinstance(image, Deep):
        image = image.scaled(*(value_range or ValueRange()).of(image))
    profile = image.info.get("icc_profile")
    try:
        if not image.has_transparency_data:
            return in_srgb(image, profile)
        image = image.convert("RGBA")
    except (ValueError, TypeError) as error:
        raise BrokenItem(f"it is damaged ({str(error)[:100]})") from None
    colours, alpha = in_srgb(image, profile), image.getchannel("A")
    if alpha.getextrema() != (255, 255):
        colours.putalpha(alpha)
    return colours


def on_white(image: Image.Image) -> Image.Image:
    """An RGB or RGBA image as RGB."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def check_texture(content: bytes) -> None:
    read_image(content, may_be_thin=True, formats=_TEXTURE_FORMATS)


def texture_colours(image: Image.Image) -> Image.Image:
    """8-bit RGB of an image that a mesh's reader has opened.

    Its alpha is dropped, as it often is not opacity. Viewers of meshes ignore its profile, and take its whole range.
    """
    if image.format not in (None, *_TEXTURE_FORMATS) or image.width * image.height > MAX_PIXELS:
        raise BrokenItem(f"it has a texture in {image.format} of {image.width}x{image.height}; use a smaller PNG")
    deep = deep_grey(image)
    return (deep.scaled(0, deep.white) if deep else image).convert("RGB")
