"""A piece of a mesh with one material, and its colour at any point."""

import dataclasses

import numpy as np
from PIL import Image

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.images import Pixels, texture_colours
from genk8s_trainers.families.mira.cameras import Array

GREY, WHITE = np.full(3, 180), np.full(3, 255)

_LARGEST_TEXTURE = 1024


@dataclasses.dataclass
class Part:
    vertices: Array
    faces: Array
    colours: Array
    """The colours at each face's corners, [faces, 3, 3] in 0 to 255. They tint the texture, if there is one."""
    texture: Pixels | None = None
    uv: Array | None = None
    is_linear: bool = False
    """Whether `colours` are amounts of light, as in glTF. Otherwise they are sRGB, as a texture always is."""

    def __post_init__(self) -> None:
        self.colours = np.broadcast_to(self.colours.astype(np.float32), (len(self.faces), 3, 3))

    def colours_at(self, faces: Array, weights: Array) -> Array:
        """In sRGB from 0 to 255."""
        colours: Array = np.einsum("nk,nkc->nc", weights, self.colours[faces])
        if self.texture is not None and self.uv is not None:
            u, v = np.nan_to_num(np.einsum("nk,nkc->cn", weights, self.uv[self.faces[faces]])) % 1
            height, width = self.texture.shape[:2]
            rows = ((1 - v) * height).astype(int).clip(0, height - 1)
            texels = self.texture[rows, (u * width).astype(int).clip(0, width - 1)] / 255
            colours *= linear_of(texels) if self.is_linear else texels
        return 255 * srgb_of(colours / 255) if self.is_linear else colours


def linear_of(srgb: Array) -> Array:
    """Both are from 0 to 1."""
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def srgb_of(linear: Array) -> Array:
    linear = linear.clip(0, 1)
    return np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)


def checked_faces(faces: Array, vertices: Array) -> Array:
    if faces.min() < 0 or faces.max() >= len(vertices):
        raise BrokenItem("a face names a vertex that it does not have")
    return np.asarray(faces)


def texture_of(image: Image.Image | None) -> Pixels | None:
    if image is None:
        return None
    image = texture_colours(image)
    image.thumbnail((_LARGEST_TEXTURE, _LARGEST_TEXTURE))
    return np.asarray(image)
