"""Colour profiles: turning an image's own colours into sRGB."""

import functools
import io
import itertools
import struct

import numpy as np
from PIL import Image, ImageCms

from genk8s_trainers.data.files import BrokenItem

_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_HDR_TRANSFERS = (16, 18)
"""PQ and HLG, by their numbers in ITU-T H.273."""
_PRIMARIES = {
    9: ((0.67348, 0.27904, -0.00194), (0.16566, 0.67534, 0.02998), (0.12505, 0.04562, 0.79684)),
    12: ((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407)),
}
"""Red, green and blue of BT.2020 and Display P3, by the same standard's numbers, in XYZ under D50."""
_SAME_WITHIN = 2
_TAG_TABLE, _TAG = 128, struct.Struct(">4sII")


def in_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """RGB without alpha. As in a viewer, a profile that is damaged or for another kind of image is ignored."""
    transform = _transform(profile, image.mode == "CMYK") if isinstance(profile, bytes) else None
    colours = image.convert("RGB")
    if transform is None or (transform.input_mode == "L" and np.ptp(np.asarray(colours), axis=2).any()):
        return colours
    return transform.apply(image.convert(transform.input_mode))


@functools.cache
def profile_of(primaries: int, transfer: int) -> bytes | None:
    """The profile for a HEIF file that names its colours by number, or None for sRGB."""
    if transfer in _HDR_TRANSFERS:
        raise BrokenItem("it is an HDR photograph, which has no one look in sRGB; export it as SDR")
    if primaries not in _PRIMARIES:
        return None
    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    (count,) = struct.unpack_from(">I", profile, _TAG_TABLE)
    places = {name: at for name, at, _ in _TAG.iter_unpack(profile[_TAG_TABLE + 4 :][: count * _TAG.size])}
    for name, colour in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _PRIMARIES[primaries], strict=True):
        struct.pack_into(">3i", profile, places[name] + 8, *(round(value * 2**16) for value in colour))
    return bytes(profile)


@functools.lru_cache(32)
def _transform(profile: bytes, is_cmyk: bool) -> ImageCms.ImageCmsTransform | None:
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = _MODES[own.profile.xcolor_space]
        transform = ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    if (mode == "CMYK") != is_cmyk:
        return None
    return transform if is_cmyk or not _is_srgb(transform) else None


def _is_srgb(transform: ImageCms.ImageCmsTransform) -> bool:
    """The many profiles for sRGB differ in their rounding. Images that have one keep their exact values."""
    lattice = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    probe = Image.fromarray(lattice).convert(transform.input_mode)
    changes = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return bool(np.abs(changes).max() <= _SAME_WITHIN)
