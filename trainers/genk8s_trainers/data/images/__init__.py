"""Users' images: decoding them, reading their layout, and preparing them."""

from genk8s_trainers.data.images.decoding import (
    IMAGE_SUFFIXES,
    MAX_ASPECT,
    MAX_PIXELS,
    Pixels,
    decode_image,
    decode_texture,
    decode_with_alpha,
    texture_colours,
)
from genk8s_trainers.data.images.layout import NO_CLASS, labelled_items
from genk8s_trainers.data.images.preparer import PicturePreparer

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_ASPECT",
    "MAX_PIXELS",
    "NO_CLASS",
    "PicturePreparer",
    "Pixels",
    "decode_image",
    "decode_texture",
    "decode_with_alpha",
    "labelled_items",
    "texture_colours",
]
