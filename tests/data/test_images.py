"""Images as people have them all decode to what a viewer shows."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from genk8s_trainers.data import BrokenItem
from genk8s_trainers.data.images import decode_image
from tests.data.preparing import encoded

ORANGE, GREY, WHITE = (200, 100, 50), (128, 128, 128), (255, 255, 255)


def plain(mode, value):
    return Image.new(mode, (16, 16), value)


def palette():
    image = plain("P", 1)
    image.putpalette([0, 0, 0, *ORANGE])
    return image


@pytest.mark.parametrize(
    ("content", "colour"),
    [
        pytest.param(encoded(plain("L", 128), "JPEG"), GREY, id="grey"),
        pytest.param(encoded(plain("1", 1)), WHITE, id="one bit"),
        pytest.param(encoded(palette(), "GIF"), ORANGE, id="palette"),
        pytest.param(encoded(palette(), transparency=1), WHITE, id="clear palette"),
        pytest.param(encoded(plain("CMYK", (55, 155, 205, 0)), "JPEG", quality=100), ORANGE, id="cmyk"),
        pytest.param(encoded(plain("I;16", 128 * 257)), GREY, id="16 bits"),
        pytest.param(encoded(plain("I;16B", 128 * 257), "TIFF"), GREY, id="16 bits, big end"),
        pytest.param(encoded(plain("I;16", 7), transparency=7), WHITE, id="clear 16 bits"),
        pytest.param(encoded(plain("F", 0.5), "TIFF"), GREY, id="floats"),
        pytest.param(encoded(plain("RGBA", (0, 0, 0, 127))), GREY, id="half clear"),
        pytest.param(encoded(plain("LA", (0, 0))), WHITE, id="clear grey"),
        pytest.param(encoded(plain("RGB", ORANGE), "WEBP", lossless=True), ORANGE, id="webp"),
        pytest.param(encoded(plain("RGB", ORANGE), "JPEG", exif=b"Exif\0\0II*\0junk"), ORANGE, id="damaged exif"),
    ],
)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_mode_gives_its_colour(content, colour):
    pixels = np.asarray(decode_image(content))
    assert (pixels.shape, pixels.dtype) == ((16, 16, 3), np.uint8)
    assert np.abs(pixels.astype(int) - colour).max() <= 2


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_exif_turns_a_image_upright(kind):
    upright = Image.new("RGB", (16, 32))
    upright.paste(WHITE, (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = np.asarray(decode_image(encoded(upright.rotate(90, expand=True), kind, exif=exif)))
    assert pixels.shape == (32, 16, 3)
    assert pixels[:14].min() > 230 and pixels[18:].max() < 25


def claiming(width, height):
    """A PNG whose header claims a size, so that only decoding it would show that the pixels are missing."""
    content = encoded(plain("L", 0))
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty"),
        (b"<html>404</html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encoded(Image.effect_noise((64, 64), 50), "JPEG")[:900], "damaged"),
        (claiming(9_000, 9_000), "80 million pixels"),
        (claiming(100_000, 100_000), "80 million pixels"),
        (claiming(1, 1_000), "times as long"),
    ],
    ids=range(7),
)
def test_what_is_no_usable_image_says_why(content, reason):
    with pytest.raises(BrokenItem, match=reason):
        decode_image(content)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "GIF", "BMP", "WEBP"]), st.integers(0, 200), st.binary(min_size=1, max_size=2))
def test_any_damage_gives_a_image_or_a_reason(kind, position, junk):
    content = encoded(plain("RGB", ORANGE), kind)
    try:
        assert decode_image(content[:position] + junk + content[position + len(junk) :]).mode == "RGB"
    except BrokenItem as error:
        assert str(error).startswith("it ")
