import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_sets import encode, noise
from PIL import Image, ImageOps

from visgraft.core.errors import DataError
from visgraft.data.images.decode import MAX_FILE_BYTES, decode_image, read_image
from visgraft.data.images.listing import find_images

PHOTO = encode(noise(0, 64, 96), "JPEG", quality=90)


def by_pillow(encoded):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(encoded))).convert("RGB"))


def with_segment(marker, body):
    return PHOTO[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(body) + 2) + body + PHOTO[2:]


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_comes_out_as_pillow_turns_it(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    encoded = encode(noise(1), format, exif=exif)
    pixels = decode_image(encoded, "photo")
    assert pixels.shape == ((16, 12, 3) if 5 <= orientation <= 8 else (12, 16, 3))
    assert pixels.flags.c_contiguous and pixels.flags.writeable and pixels.dtype == np.uint8
    np.testing.assert_array_equal(pixels, by_pillow(encoded))


@pytest.mark.parametrize(("order", "mark"), [("<", b"II*\0"), (">", b"MM\0*")])
@pytest.mark.parametrize(("kind", "value"), [(3, "H2x"), (4, "I")])
def test_orientation_is_read_in_either_byte_order_and_width(order, mark, kind, value):
    exif = b"Exif\0\0" + mark + struct.pack(f"{order}IHHHI{value}I", 8, 1, 0x0112, kind, 1, 6, 0)
    np.testing.assert_array_equal(decode_image(with_segment(0xE1, exif), "photo"), np.rot90(by_pillow(PHOTO), -1))


def test_a_thumbnail_in_the_header_does_not_stand_for_the_photo():
    exif = Image.Exif()
    exif[0x0112] = 6
    thumbnail = encode(noise(2, 8, 8), "JPEG", exif=exif)
    assert decode_image(with_segment(0xED, thumbnail), "photo", min_side=32).shape == (32, 48, 3)


@pytest.mark.parametrize(
    "quirky",
    [
        pytest.param(PHOTO[:-2], id="no end marker"),
        pytest.param(PHOTO + b"a video follows" * 50, id="trailing data"),
        pytest.param(PHOTO[:-2] + b"\0" * 40 + PHOTO[-2:], id="padding before the end"),
        pytest.param(PHOTO.replace(b"\xff\xdb", b"\1\2\3\xff\xdb", 1), id="junk between segments"),
        pytest.param(PHOTO.replace(b"JFIF\0\1", b"JFIF\0\7", 1), id="unknown JFIF version"),
        pytest.param(with_segment(0xE1, b"Exif\0\0MM\0*\xff\xff\xff\xff"), id="broken EXIF"),
    ],
)
def test_harmless_quirks_change_nothing(quirky):
    np.testing.assert_array_equal(decode_image(quirky, "photo"), by_pillow(PHOTO))
    assert decode_image(quirky, "photo", min_side=16).shape == (16, 24, 3)


@pytest.mark.parametrize("min_side", [None, 1])
@pytest.mark.parametrize(
    "damaged",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"<html>404</html>", id="a web page"),
        pytest.param(PHOTO[:100], id="half a header"),
        pytest.param(PHOTO[:3000], id="truncated"),
        pytest.param(PHOTO[:3000] + PHOTO[-2:], id="truncated, then closed"),
        pytest.param(PHOTO[:3000].ljust(len(PHOTO), b"\0"), id="an unfinished download"),
        pytest.param(encode(noise(0, 64, 96), "JPEG", progressive=True)[:2500], id="truncated progressive"),
        pytest.param(encode(Image.fromarray(noise(0, 64, 96)).convert("CMYK"), "JPEG")[:3000] + PHOTO[-2:], id="CMYK"),
        *(pytest.param(encode(noise(0, 64, 96), name)[:2000], id=name) for name in ("PNG", "WEBP", "GIF", "BMP")),
        pytest.param(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n%%EndComments\n", id="PostScript"),
    ],
)
def test_a_damaged_file_is_named(damaged, min_side):
    with pytest.raises(DataError, match=r"cannot decode cats/1\.jpg"):
        decode_image(damaged, "cats/1.jpg", min_side)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "GIF"]), st.floats(0, 0.999), st.binary(min_size=1, max_size=4))
def test_the_quick_decode_fails_on_just_the_files_that_the_full_one_fails_on(format, place, junk):
    encoded = bytearray(encode(noise(3, 32, 32), format))
    start = int(place * len(encoded))
    encoded[start : start + len(junk)] = junk

    def decodes(min_side):
        try:
            return decode_image(bytes(encoded), "photo", min_side).shape[2] == 3
        except DataError:
            return False

    assert decodes(1) == decodes(None)


@given(st.integers(1, 150), st.integers(1, 150), st.integers(1, 40), st.sampled_from(["RGB", "L", "CMYK"]))
def test_min_side_picks_the_smallest_halving_that_is_large_enough(height, width, min_side, mode):
    encoded = encode(Image.fromarray(noise(0, height, width)).convert(mode), "JPEG")
    factor = max(factor for factor in (1, 2, 4, 8) if factor == 1 or min(height, width) / factor >= min_side)
    assert decode_image(encoded, "photo", min_side).shape == (-(-height // factor), -(-width // factor), 3)


RAMP = np.tile(np.arange(256), (2, 1))


@pytest.mark.parametrize(
    ("values", "format"),
    [
        ((RAMP * 257).astype(np.uint16), "PNG"),
        ((RAMP * 257).astype(">u2"), "TIFF"),
        ((RAMP * 257).astype(np.uint16), "PPM"),
        ((RAMP / 255).astype(np.float32), "TIFF"),
        (RAMP.astype(np.uint8), "PNG"),
    ],
)
def test_a_grey_ramp_stays_a_ramp_in_all_three_channels(values, format):
    np.testing.assert_array_equal(decode_image(encode(values, format), "ramp"), np.dstack([RAMP] * 3))


def test_a_sound_avif_is_read():
    file = io.BytesIO()
    Image.new("RGB", (24, 16), (200, 40, 90)).save(file, "AVIF", quality=100)
    np.testing.assert_allclose(decode_image(file.getvalue(), "a.avif"), np.full((16, 24, 3), (200, 40, 90)), atol=3)


def test_floats_with_no_known_white_are_refused():
    with pytest.raises(DataError, match=r"depth\.tif.*0\.0 to 255\.0"):
        decode_image(encode(RAMP.astype(np.float32), "TIFF"), "depth.tif")


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_inks_give_their_colour(format):
    red = encode(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format)
    np.testing.assert_allclose(decode_image(red, "red")[4, 4], (255, 0, 0), atol=2)


def test_transparency_becomes_white():
    rgba = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 8, 7, 255]]], np.uint8)
    assert decode_image(encode(rgba), "logo").tolist() == [[[255] * 3, [127] * 3, [9, 8, 7]]]
    assert (decode_image(encode(Image.new("P", (2, 2)), "GIF", transparency=0), "logo") == 255).all()


def test_an_image_past_the_pixel_limit_is_refused_by_its_header():
    frame = PHOTO.index(b"\xff\xc0") + 5
    jpeg = PHOTO[:frame] + struct.pack(">HH", 60000, 60000) + PHOTO[frame + 4 :]
    png = encode(noise(0))
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + png[24:29]
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    for encoded in (jpeg, png):
        with pytest.raises(DataError, match=r"huge .*past the limit of [\d,]+ pixels"):
            decode_image(encoded, "huge")


def test_a_file_that_is_missing_or_too_large_is_named(tmp_path):
    with pytest.raises(DataError, match=r"film\.jpg: No such file"):
        read_image(tmp_path / "film.jpg")
    with (tmp_path / "film.jpg").open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(DataError, match=r"film\.jpg is larger than 1 GiB"):
        read_image(tmp_path / "film.jpg")


def test_real_files_match_pillow_wherever_they_are_opaque(shared_data):
    paths = list(find_images(shared_data / "images"))
    assert len(paths) == sum(path.suffix not in ("", ".txt") for path in (shared_data / "images").rglob("*"))
    for path in paths:
        with Image.open(path) as image:
            if image.mode == "I;16":
                expected = np.dstack([np.asarray(image) >> 8] * 3 + [np.full(image.size[::-1], 255)])
            else:
                expected = np.asarray(ImageOps.exif_transpose(image).convert("RGBA")).astype(int)
        pixels = read_image(path)
        assert np.abs(pixels - expected[..., :3])[expected[..., 3] == 255].max(initial=0) <= 1, path
        assert (pixels[expected[..., 3] == 0] == 255).all(), path
