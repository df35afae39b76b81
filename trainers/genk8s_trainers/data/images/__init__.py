"""Users' images: decoding them, reading their layout, and preparing them."""

from genk8s_trainers.data.images.decoding import (
    Pixels,
    check_texture,
    decode_image,
    decode_with_alpha,
    on_white,
    texture_colours,
)
from genk8s_trainers.data.images.finding import SOURCE_SUFFIXES, image_files
from genk8s_trainers.data.images.formats import IMAGE_SUFFIXES, MAX_ASPECT, MAX_PIXELS
from genk8s_trainers.data.images.items import labelled_items
from genk8s_trainers.data.images.layout import NO_CLASS
from genk8s_trainers.data.images.preparer import PicturePreparer
from genk8s_trainers.data.images.value_range import ValueRange

__all__ = [
    "IMAGE_SUFFIXES",
    "MAX_ASPECT",
    "MAX_PIXELS",
    "NO_CLASS",
    "SOURCE_SUFFIXES",
    "PicturePreparer",
    "Pixels",
    "ValueRange",
    "check_texture",
    "decode_image",
    "decode_with_alpha",
    "image_files",
    "labelled_items",
    "on_white",
    "texture_colours",
]
