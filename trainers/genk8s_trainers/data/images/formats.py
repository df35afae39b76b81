"""Reading the values that an image file stores, before any decision on how they look."""

import dataclasses
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from genk8s_trainers.data.files import BrokenItem
from genk8s_trainers.data.images.profiles import profile_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.utils.extras import needing_extra

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"}
    | {".heic", ".heif", ".hif"}
)
MAX_PIXELS = 80_000_000
MAX_ASPECT = 100
# Pillow picks a reader by content, not by extension. Only these are allowed, as some others run external programs.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")

_TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} million pixels"
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH = 24
"""Where a PNG's header has the bits of a channel."""
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _STRAIGHT = 1, 2

# `MAX_PIXELS` is below Pillow's own limit, and an image over it is reported as a broken item.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


@dataclasses.dataclass
class Deep:
    """An image of more than 8 bits a channel."""

    values: NDArray[Any]
    """[height, width] for grey, or [height, width, 3]."""
    alpha: NDArray[Any] | None = None
    profile: bytes | None = None
    orientation: int = 1
    is_negative: bool = False
    is_premultiplied: bool = False

    @property
    def white(self) -> float:
        """The value that is white by convention."""
        return 1 if self.values.dtype.kind == "f" else 65535

    def scaled(self, black: float, white: float) -> Image.Image:
        """The upright 8-bit image. Values outside the range are clipped, and those that are not numbers are black."""
        if self.values.ndim == 3 and self.values.dtype == np.uint16 and (black, white) == (0, 65535):
            # Pillow rounds this way, and the fingerprints of prepared data depend on it.
            levels = (self.values >> 8).astype(np.uint8)
        else:
            levels = _as_bytes(self.values, black, white)
        image = Image.fromarray(255 - levels if self.is_negative else levels)
        if self.alpha is not None:
            alpha = self.alpha >> 8 if self.alpha.dtype == np.uint16 else _as_bytes(self.alpha, 0, self.white)
            bands = [*image.convert("RGB").split(), Image.fromarray(alpha.astype(np.uint8))]
            image = Image.merge("RGBa" if self.is_premultiplied else "RGBA", bands).convert("RGBA")
        image.getexif()[ExifTags.Base.Orientation] = self.orientation
        image = _upright(image)
        image.info["icc_profile"] = self.profile
        return image


def read_image(content: bytes, may_be_thin: bool = False, formats: Sequence[str] = FORMATS) -> Image.Image | Deep:
    """An upright 8-bit image in its own mode, or else the deeper values. Raises `BrokenItem`."""
    try:
        return _read(content, may_be_thin, formats)
    except Image.DecompressionBombError:
        raise BrokenItem(_TOO_LARGE) from None
    except UnidentifiedImageError:
        raise BrokenItem("it is not an image" if content else "it is empty") from None
    except (BrokenItem, UserError, MemoryError):
        raise
    except Exception as error:
        # The readers raise nearly every type on damaged files.
        raise BrokenItem(f"it is damaged ({' '.join(str(error).split())[:100]})") from None


def deep_grey(image: Image.Image) -> Deep | None:
    """The values of a grey image of more than 8 bits, which Pillow's own conversion would clip at 255."""
    if image.mode != "F" and not image.mode.startswith("I"):
        return None
    values, clear = np.asarray(image), image.info.get("transparency")
    alpha = None if clear is None else np.where(values == clear, 0, 65535).astype(np.uint16)
    return Deep(values, alpha, image.info.get("icc_profile"))


def _read(content: bytes, may_be_thin: bool, formats: Sequence[str]) -> Image.Image | Deep:
    Image.init()
    try:
        image = Image.open(io.BytesIO(content), formats=[name for name in formats if name in Image.OPEN])
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp":
            return _heif(content, may_be_thin)
        if content.startswith(_TIFF_STARTS):
            return _deep_tiff(content, may_be_thin)
        raise
    _check_size(image.size, may_be_thin)
    # Pillow keeps only the upper 8 bits of colours, which leaves little of 12-bit data.
    tags = getattr(image, "tag_v2", {})
    is_plain = tags.get(ExifTags.Base.PhotometricInterpretation) in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB)
    if is_plain and np.max(tags.get(ExifTags.Base.BitsPerSample, 1)) > 8:
        return _deep_tiff(content, may_be_thin)
    if content.startswith(b"P6") and image.tile[0].args == ("RGB", 65535):
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return Deep(values.reshape(image.height, image.width, 3).astype(np.int32))
    image.load()
    if image.format == "PNG" and content[_PNG_DEPTH] == 16 and not image.mode.startswith("I"):
        return _deep_png(content, image)
    upright = _upright(image)
    return deep_grey(upright) or upright


def _heif(content: bytes, may_be_thin: bool) -> Image.Image:
    """The primary image. Its decoder has already turned it upright."""
    with needing_extra("train"):
        import pi_heif

    file = pi_heif.open_heif(io.BytesIO(content))
    _check_size(file.size, may_be_thin)
    image: Image.Image = file.to_pillow()
    if described := image.info.get("nclx_profile"):
        image.info["icc_profile"] = profile_of(described["color_primaries"], described["transfer_characteristics"])
    if deep := deep_grey(image):
        return deep.scaled(0, deep.white)
    return image.convert("RGBA") if image.mode == "RGBa" else image


def _deep_png(content: bytes, image: Image.Image) -> Deep:
    with needing_extra("train"):
        import imagecodecs

    values = imagecodecs.png_decode(content)
    colours = values[..., :3] if values.shape[2] > 2 else values[..., [0, 0, 0]]
    alpha = values[..., -1] if values.shape[2] in (2, 4) else None
    return Deep(colours, alpha, image.info.get("icc_profile"), image.getexif().get(ExifTags.Base.Orientation, 1))


def _deep_tiff(content: bytes, may_be_thin: bool) -> Deep:
    with needing_extra("train"):
        import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page = file.pages.first
        _check_size((page.imagewidth, page.imagelength), may_be_thin)
        colours, extra = 3 if page.photometric == _RGB else 1, next(iter(page.extrasamples), None)
        has_alpha = extra in (_PREMULTIPLIED, _STRAIGHT)
        is_plain = page.photometric in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) and page.imagedepth == 1
        is_deep = page.bitspersample > 8 and page.dtype.kind in "uif"
        if not (is_plain and is_deep) or page.samplesperpixel > (4 if colours == 3 else 1 + has_alpha):
            raise BrokenItem(f"its {page.samplesperpixel} bands of {page.dtype} are not grey or RGB; save it as either")
        values = page.asarray(maxworkers=1)
        bands = np.moveaxis(values, page.axes.index("S"), -1) if "S" in page.axes else values[..., None]
        return Deep(
            bands[..., :3] if colours == 3 else bands[..., 0],
            bands[..., colours] if has_alpha else None,
            page.tags.valueof("InterColorProfile"),
            int(page.tags.valueof("Orientation", 1)),
            is_negative=page.photometric == _WHITE_IS_ZERO,
            is_premultiplied=extra == _PREMULTIPLIED,
        )


def _check_size(size: tuple[int, int], may_be_thin: bool) -> None:
    width, height = size
    if width * height > MAX_PIXELS:
        raise BrokenItem(_TOO_LARGE)
    if max(width, height) > MAX_ASPECT * min(width, height) and not may_be_thin:
        # Enlarging its short side to a crop would pass the pixel limit.
        raise BrokenItem(f"it is over {MAX_ASPECT} times as long as it is wide")


def _upright(image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except Exception:
        # A damaged EXIF block is no reason to skip the image, which any viewer would show.
        return image


def _as_bytes(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    exact = values.astype(np.promote_types(values.dtype, np.float32))
    above = np.nan_to_num(exact.clip(black, white) - black)
    levels: NDArray[np.uint8] = np.rint(above * (255 / (white - black))).astype(np.uint8)
    return levels
