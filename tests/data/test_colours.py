"""Profiles, HEIC and values of more than 8 bits give the colours that a viewer shows."""

import io
import re
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from genk8s_trainers.config import Config, DataConfig
from genk8s_trainers.data import BrokenItem, open_data
from genk8s_trainers.data.images import PicturePreparer, ValueRange, decode_image, decode_with_alpha
from genk8s_trainers.data.images.profiles import profile_of
from genk8s_trainers.errors import UserError
from genk8s_trainers.family import find_family
from tests.data.preparing import encoded, prepare, write_files

HEIC = Path(__file__).parent / "heic"
"""Made by pillow-heif, whose encoder is no dependency. Their colour is `ORANGE`, or a grey of 128."""
ORANGE = (200, 100, 50)
ORANGE_OF_P3 = (215, 93, 31)
"""By the matrix of CSS Color 4."""
P3, SRGB = profile_of(12, 13), ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RAMP = np.linspace(0, 1, 256).reshape(16, 16)
LEVELS = np.arange(256).reshape(16, 16, 1).repeat(3, 2)
TWELVE = (RAMP * 4095).round().astype(np.uint16)


def close(pixels, expected, within=1):
    return np.abs(np.asarray(pixels, int) - expected).max() <= within


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def rgb(values):
    return np.dstack([values] * 3)


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGB"), ("PNG", "P"), ("JPEG", "RGB"), ("TIFF", "RGB")])
def test_a_profile_is_applied(kind, mode):
    image = Image.new(mode, (8, 8), ORANGE)
    assert close(decode_image(encoded(image, kind, icc_profile=P3)), ORANGE_OF_P3, 2)


def test_a_profile_changes_neither_alpha_nor_the_white_behind_it():
    content = encoded(Image.new("RGBA", (8, 8), (*ORANGE, 51)), icc_profile=P3)
    assert close(decode_with_alpha(content), (*ORANGE_OF_P3, 51))
    assert close(decode_image(content), 204 + 0.2 * np.array(ORANGE_OF_P3))


@pytest.mark.parametrize("profile", [SRGB, b"junk", P3[:200], P3[:16] + b"CMYK" + P3[20:]], ids=range(4))
def test_srgb_and_unusable_profiles_change_no_value(profile):
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    np.testing.assert_array_equal(decode_image(encoded(Image.fromarray(pixels), icc_profile=profile)), pixels)


def test_heic_is_read_upright_and_in_its_colours(tmp_path):
    source = write_files(tmp_path / "source", {"IMG_1.HEIC": (HEIC / "turned.heic").read_bytes()})
    pixels = prepare(source, tmp_path / "data").train.read([0])[0]["pixels"]
    assert pixels.shape == (32, 16, 3) and close(pixels[:14], 255, 3) and close(pixels[18:], ORANGE, 3)
    assert close(decode_image((HEIC / "p3.heic").read_bytes()), ORANGE_OF_P3, 3)
    assert close(decode_image((HEIC / "ten_bits.heic").read_bytes()), 128)


@pytest.mark.parametrize(("name", "length", "reason"), [("hdr", None, "export it as SDR"), ("p3", 300, "damaged")])
def test_heic_that_cannot_be_shown_says_why(name, length, reason):
    with pytest.raises(BrokenItem, match=reason):
        decode_image((HEIC / f"{name}.heic").read_bytes()[:length])


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        pytest.param(encoded(Image.fromarray(TWELVE)), "0,4095", id="grey PNG"),
        pytest.param(imagecodecs.png_encode(rgb(TWELVE)), "0,4095", id="colour PNG"),
        pytest.param(b"P6 16 16 65535\n" + rgb(TWELVE).astype(">u2").tobytes(), "0,4095", id="colour PPM"),
        pytest.param(tiff(rgb(TWELVE), compression="lzw"), "0,4095", id="colour TIFF"),
        pytest.param(tiff(np.stack([TWELVE] * 3), photometric="rgb", planarconfig="separate"), "0,4095", id="planes"),
        pytest.param(tiff(4095 - TWELVE, photometric="miniswhite"), "0,4095", id="negative"),
        pytest.param(tiff(np.rot90(TWELVE), extratags=[(274, "H", 1, 6)]), "0,4095", id="turned"),
        pytest.param(tiff(TWELVE + 32768), "32768,36863", id="offset"),
        pytest.param(tiff(TWELVE.astype(np.int16) - 1024), "-1024,3071", id="signed"),
        pytest.param(tiff((RAMP * 6 - 3).astype(np.float32)), "-3,3", id="floats"),
        pytest.param(tiff(rgb(RAMP * 255), photometric="rgb"), "0,255", id="colour doubles"),
        pytest.param(tiff((RAMP / 4).astype(np.float16)), "0,0.25", id="small halves"),
    ],
)
def test_values_that_do_not_fill_their_range_are_refused_with_a_setting_that_keeps_their_contrast(content, advice):
    with pytest.raises(UserError, match=rf"add data.value_range={re.escape(advice)}[,.](?!\d)"):
        decode_image(content)
    given = find_family("vq").resolve("tiny", None, [f"data.value_range={advice}"]).data.value_range
    assert close(decode_image(content, value_range=ValueRange(given)), LEVELS)


def test_full_ranges_need_no_setting():
    full = np.random.default_rng(0).integers(2**16, size=(16, 16, 4), dtype=np.uint16)
    for content in (imagecodecs.png_encode(full), tiff(full, photometric="rgb", extrasamples=["unassalpha"])):
        np.testing.assert_array_equal(decode_with_alpha(content), Image.open(io.BytesIO(content)))
    assert close(decode_image(tiff(rgb(np.where(RAMP, RAMP, np.nan)).astype(np.float32), photometric="rgb")), LEVELS)


def test_a_hot_pixel_does_not_hide_12_bits():
    values = np.tile(TWELVE, (4, 4))
    values[0, 0] = 65535
    with pytest.raises(UserError, match="value_range=0,4095"):
        decode_image(tiff(values))


def test_bands_that_are_no_colours_are_not_guessed():
    with pytest.raises(BrokenItem, match="5 bands of uint16"):
        decode_image(tiff(np.dstack([TWELVE] * 5), photometric="minisblack", planarconfig="contig"))


def brightest(data):
    return sorted(int(record["pixels"].max()) for record in data.train.scan())


def test_a_set_has_one_range_which_is_kept_with_its_data(tmp_path):
    plain = encoded(Image.new("L", (4, 4), 7))
    source = write_files(tmp_path / "scans", {"a.tif": tiff(TWELVE // 5), "b.tif": tiff(TWELVE), "c.png": plain})
    with pytest.raises(UserError, match="value_range=0,4095"):
        prepare(source, out := tmp_path / "data")
    assert brightest(prepare(source, out, value_range=[0, 4095])) == [7, 51, 255]
    with pytest.raises(UserError, match="other settings"):
        prepare(source, out, value_range=[0, 1023])
    with pytest.raises(UserError, match=r"prepared with data.value_range=\[0, 4095\]"):
        open_data(Config(data=DataConfig(path=str(out), value_range=[0, 1023])), PicturePreparer())


def test_a_dark_image_among_bright_ones_stays_dark_but_none_is_clipped(tmp_path):
    images = {"a.tif": tiff(RAMP / 5), "b.tif": tiff(RAMP), "c.tif": tiff(RAMP)}
    assert brightest(prepare(write_files(tmp_path / "source", images), tmp_path / "data")) == [51, 255, 255]
    with pytest.raises(UserError, match=r"value_range=0,9\."):
        prepare(write_files(tmp_path / "source", {"d.tif": tiff(RAMP * 9)}), tmp_path / "more")


def test_shrunken_copies_of_12_bit_images_are_left_out(tmp_path):
    files = {"16/a.tif": tiff(TWELVE), "64/a.tif": tiff(TWELVE.repeat(4, 0).repeat(4, 1))}
    data = prepare(write_files(tmp_path / "source", files), tmp_path / "data", value_range=[0, 4095])
    assert [record["pixels"].shape for record in data.train.scan()] == [(64, 64, 3)]


@pytest.mark.parametrize("given", ["4095", "9,1", "1,2,3"])
def test_a_range_is_two_rising_numbers(given):
    with pytest.raises(UserError, match="as in 0,4095"):
        find_family("vq").resolve("tiny", None, [f"data.value_range={given}"])
