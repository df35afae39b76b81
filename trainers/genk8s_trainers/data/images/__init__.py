"""Decoding users' images to plain RGB, taking classes from folder names, and a ready-made preparer for images."""

import dataclasses
import io
import logging
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from genk8s_trainers.data.files import BrokenItem, SourceFile
from genk8s_trainers.data.preparer import HELD_OUT, TRAIN, Item, Preparer, Record
from genk8s_trainers.data.sources import Source
from genk8s_trainers.errors import UserError

log = logging.getLogger(__name__)

Pixels = NDArray[np.uint8]
T = TypeVar("T")

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
)
MAX_PIXELS = 80_000_000
MAX_ASPECT = 100
NO_CLASS = "."
"""The class of images that are in no sub-folder."""

_SPLITS = dict.fromkeys(("train", "training"), TRAIN) | dict.fromkeys(
    ("val", "valid", "validation", "test", "testing"), HELD_OUT
)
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


def labelled_items(files: Sequence[SourceFile]) -> tuple[list[Item], list[str]]:
    """Return an item for each file, and the sorted classes. A class is a top folder, or one below `train` or `val`."""
    tops = {file.name.partition("/")[0] for file in files if "/" in file.name}
    has_splits = {_SPLITS.get(top.lower()) for top in tops} >= {TRAIN, HELD_OUT}
    if has_splits and (others := sorted(top for top in tops if top.lower() not in _SPLITS)):
        raise UserError(
            f"The folder {others[0][:100]!r} holds images, but lies beside the training and held-out folders. "
            "Move it away or into one of them; if they are all classes, rename the one called like a split."
        )

    def place(file: SourceFile) -> tuple[str | None, str]:
        folders = file.name.split("/")[:-1]
        split = _SPLITS[folders.pop(0).lower()] if has_splits and folders else None
        return split, folders[0] if folders else NO_CLASS

    names = {name for split, name in map(place, files) if split != HELD_OUT}
    classes = sorted(names, key=lambda name: (name == NO_CLASS, name))
    if NO_CLASS in names and len(names) > 1:
        log.warning("Some images are in no class folder. They form the last class, %r.", NO_CLASS)
    labels = {name: label for label, name in enumerate(classes)}
    places = zip(files, map(place, files), strict=True)
    items = [Item(file.name, (file,), labels[name], split) for file, (split, name) in places if name in labels]
    if len(items) < len(files):
        log.warning("Skipping %d held-out images whose class is not among the training ones.", len(files) - len(items))
    if has_splits and not any(item.split == HELD_OUT for item in items):
        log.warning("No held-out image is left, so data.held_out of the training ones are held out.")
        items = [dataclasses.replace(item, split=None) for item in items]
    return items, classes


class PicturePreparer(Preparer):
    """Records of `pixels` (uint8 [height, width, 3], each at its own size) and `label`."""

    kind = "pictures"

    def __init__(self, short_side: int | None = None) -> None:
        """Larger images are shrunk until their short side is `short_side`."""
        self.short_side = short_side
        self.classes: list[str] = []

    def recipe(self) -> Mapping[str, Any]:
        return {"short_side": self.short_side}

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        if (side := stored.get("short_side")) and self.short_side and side < self.short_side:
            raise UserError(
                f"The images of {location} were shrunk to {side} pixels, but these settings need {self.short_side}. "
                "Prepare the source files again with these settings, or train on smaller images."
            )

    def items(self, source: Source) -> Sequence[Item]:
        items, self.classes = labelled_items(source.files(IMAGE_SUFFIXES))
        return items

    def info(self) -> Mapping[str, Any]:
        return {"classes": self.classes}

    def load(self, item: Item) -> Iterable[Record]:
        return [{**self.convert(decode_image(item.files[0].read())), "label": np.array(item.label, np.int64)}]

    def convert(self, image: Image.Image) -> Record:
        """An image's fields, apart from its label."""
        if self.short_side and (scale := self.short_side / min(image.size)) < 1:
            size = round(image.width * scale), round(image.height * scale)
            image = image.resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
        return {"pixels": np.asarray(image)}
