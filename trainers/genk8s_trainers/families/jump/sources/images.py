"""Images from folders of images, and from MNIST, CIFAR-10, CelebA and dSprites as they are distributed."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.data.images import Pixels, ValueRange, decode_image
from genk8s_trainers.data.images.crops import center_crop
from genk8s_trainers.families.jump.sources.pickled import pickled_dict
from genk8s_trainers.families.jump.sources.table import MAX_UNPACKED_BYTES, content_of, damaged

_IDX_HEADER, _IDX_IMAGES = struct.Struct(">4I"), 2051
_CIFAR_BYTES = 3 * 32 * 32
_CELEBA_SIZE, _CELEBA_FACE = (178, 218), (25, 57, 153, 185)
_SPRITE_BYTES, _SPRITES_AT_ONCE = 64 * 64, 1024


def read_images(layout: str, file: SourceFile, side: int, value_range: ValueRange | None) -> Iterator[Pixels]:
    if layout == "mnist":
        return _mnist(file.name, content_of(file))
    if layout == "cifar10":
        return iter(_cifar(file.name, content_of(file)))
    image = decode_image(file.read(), value_range=value_range)
    if layout != "celeba":
        return iter([center_crop(image, side).transpose(2, 0, 1)])
    if image.size != _CELEBA_SIZE:
        raise BrokenItem("it is not 178x218, as CelebA's aligned images are; data.layout=pictures takes any size")
    return iter([np.asarray(image.crop(_CELEBA_FACE).resize((64, 64), Image.Resampling.BILINEAR)).transpose(2, 0, 1)])


def read_sprites(file: SourceFile) -> NDArray[np.uint8]:
    """Read dSprites as packed bits [count, 1, 64, 8], as bytes would take 3 GB. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(io.BytesIO(content_of(file))) as archive, archive.open("imgs.npy") as array:
            np.lib.format.read_magic(array)
            shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(array)
            is_large = archive.getinfo("imgs.npy").file_size > MAX_UNPACKED_BYTES
            if shape[1:] != (64, 64) or is_fortran or dtype.itemsize != 1 or is_large:
                raise ValueError
            chunks = iter(lambda: array.read(_SPRITE_BYTES * _SPRITES_AT_ONCE), b"")
            bits = np.concatenate([np.packbits(np.frombuffer(chunk, np.uint8)) for chunk in chunks])
            return bits.reshape(shape[0], 1, 64, 8)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError):
        raise damaged(file.name, "dSprites") from None


def _mnist(source: str, content: bytes) -> Iterator[Pixels]:
    magic, count, height, width = _IDX_HEADER.unpack(content[: _IDX_HEADER.size].ljust(_IDX_HEADER.size))
    if (magic, height, width) != (_IDX_IMAGES, 28, 28) or len(content) != _IDX_HEADER.size + count * height * width:
        raise damaged(source, "MNIST")
    for digit in np.frombuffer(content, np.uint8, offset=_IDX_HEADER.size).reshape(count, height, width):
        yield np.asarray(Image.fromarray(digit).resize((32, 32), Image.Resampling.BILINEAR))[None]


def _cifar(source: str, content: bytes) -> NDArray[np.uint8]:
    """The binary version has a label before each image; the Python version is a pickle."""
    stride = _CIFAR_BYTES + 1
    if not source.lower().endswith(".bin"):
        batch = pickled_dict(source, content)
        content, stride = getattr(batch.get("data", batch.get(b"data")), "content", b""), _CIFAR_BYTES
    if not content or len(content) % stride:
        raise damaged(source, "CIFAR-10")
    return np.frombuffer(content, np.uint8).reshape(-1, stride)[:, -_CIFAR_BYTES:].reshape(-1, 3, 32, 32)
