"""Colour profiles, HEIC, hidden damage, and files that are sound but are not read."""

import io
import re
import sys

import imagecodecs
import numpy as np
import pytest
from image_sets import encode, noise
from PIL import Image
from pixel_support import IMAGES, p3_as_srgb, p3_profile, srgb_profile

from visgraft.core.errors import DataError
from visgraft.data import PixelRules
from visgraft.data.images.decode import decode_image
from visgraft.data.images.header import stored_shape, turned_size
from visgraft.data.images.pixels import as_pixels

PHOTO = encode(noise(0, 64, 96), "JPEG", quality=90)
PROGRESSIVE = encode(noise(0, 64, 96), "JPEG", progressive=True)
HEIC = (IMAGES / "portrait_p3.heic").read_bytes()


@pytest.mark.parametrize(
    ("format", "mode"),
    [("JPEG", "RGB"), ("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("WEBP", "RGB"), ("TIFF", "RGB")],
)
@pytest.mark.parametrize("colour", [(200, 60, 50), (90, 180, 70)])
def test_display_p3_becomes_the_same_colour_in_srgb(format, mode, colour):
    image = Image.new("RGB", (16, 16), colour).convert(mode, palette=Image.Palette.ADAPTIVE)
    encoded = encode(
        image,
        format,
        icc_profile=p3_profile(),
        **{"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}.get(format, {}),
    )
    for given, min_side in ((encoded, None), (encoded, 4), (Image.open(io.BytesIO(encoded)), None)):
        np.testing.assert_allclose(as_pixels(given, "phone", min_side)[2, 2], p3_as_srgb(colour), atol=3)
    np.testing.assert_allclose(decode_image(encoded, "phone", rules=PixelRules(profiles=False))[2, 2], colour, atol=2)


def test_a_profile_in_several_segments_is_read_whole():
    encoded = encode(Image.new("RGB", (8, 8), (200, 60, 50)), "JPEG", icc_profile=p3_profile() + bytes(70000))
    np.testing.assert_allclose(decode_image(encoded, "phone")[2, 2], p3_as_srgb((200, 60, 50)), atol=3)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("mode", "profile"),
    [("RGB", srgb_profile()), ("RGB", b"junk" * 50), ("L", p3_profile())],
    ids=["sRGB", "broken", "of another mode"],
)
def test_a_profile_that_says_nothing_changes_no_pixel(format, mode, profile):
    image = Image.fromarray(noise(0)).convert(mode)
    with_it, without = (decode_image(encode(image, format, icc_profile=each), "photo") for each in (profile, None))
    np.testing.assert_array_equal(with_it, without)


def test_a_phones_heic_is_upright_and_in_srgb():
    pytest.importorskip("pi_heif")
    pixels = decode_image(HEIC, "IMG_1.HEIC")
    assert pixels.shape[:2] == turned_size(*stored_shape(HEIC, "IMG_1.HEIC")) == (96, 64)
    np.testing.assert_allclose([pixels[5, 5], pixels[5, -5]], [[128] * 3, p3_as_srgb((200, 60, 50))], atol=4)
    with pytest.raises(DataError, match=r"IMG_1\.HEIC: it is damaged"):
        decode_image(HEIC[:-60], "IMG_1.HEIC")


def test_a_heic_with_zeroed_data_is_refused():
    pytest.importorskip("pi_heif")
    for damaged in (HEIC[:-80] + bytes(80), HEIC[:-100] + bytes(20) + HEIC[-80:]):
        with pytest.raises(DataError, match="a part of it is zeroed"):
            decode_image(damaged, "IMG_1.HEIC")


def test_heic_without_the_extra_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(DataError, match=r"IMG_1\.HEIC.*visgraft\[heic\]"):
        decode_image(HEIC, "IMG_1.HEIC")


QUIRKS = {
    "zeros before a segment": lambda jpeg: jpeg.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1),
    "unknown JFIF version": lambda jpeg: jpeg.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "unused scan fields at zero": lambda jpeg: jpeg.replace(b"\x03\x11\0\x3f\0", b"\x03\x11\0\0\0", 1),
}


@pytest.mark.parametrize("quirk", QUIRKS.values(), ids=QUIRKS)
def test_a_harmless_quirk_does_not_hide_a_lost_half(quirk):
    assert quirk(PHOTO) != PHOTO
    np.testing.assert_array_equal(decode_image(quirk(PHOTO), "whole"), decode_image(PHOTO, "whole"))
    with pytest.raises(DataError, match="half: it is damaged"):
        decode_image(quirk(PHOTO)[:3000] + b"\xff\xd9", "half")


@pytest.mark.parametrize("ending", [b"", b"\xff\xd9"])
def test_a_progressive_jpeg_needs_every_scan(ending):
    np.testing.assert_array_equal(decode_image(PROGRESSIVE[:-2] + ending, "whole"), Image.open(io.BytesIO(PROGRESSIVE)))
    scans = [found.start() for found in re.finditer(b"\xff\xda", PROGRESSIVE)]
    assert len(scans) == 10
    for start in scans[1:]:
        with pytest.raises(DataError, match="cut: it is damaged"):
            decode_image(PROGRESSIVE[:start] + ending, "cut")


@pytest.mark.parametrize("padding", [b"", b"\0", bytes(40), b"\1\2\3"], ids=len)
@pytest.mark.parametrize(
    "options",
    [
        {"restart_marker_rows": 1},
        {"restart_marker_blocks": 5, "subsampling": 0},
        {"restart_marker_rows": 2, "progressive": True},
        {"optimize": True},
    ],
    ids=str,
)
def test_padding_before_markers_is_harmless_and_hides_no_damage(options, padding):
    clean = encode(Image.fromarray(noise(0, 24, 32)).resize((250, 190)), "JPEG", **options)
    start = clean.index(b"\xff\xda")
    jpeg = clean[:start] + re.sub(rb"(?=\xff[\xd0-\xd7\xd9])", lambda _: padding, clean[start:])
    np.testing.assert_array_equal(decode_image(jpeg, "whole"), decode_image(clean, "whole"))
    for cut in (len(jpeg) // 3, len(jpeg) // 2):
        for damaged in (
            jpeg[:cut] + jpeg[-2:],
            jpeg[:cut].ljust(len(jpeg), b"\0") + jpeg[-2:],
            jpeg[:cut] + bytes(2048) + jpeg[cut + 2048 :],
        ):
            with pytest.raises(DataError, match="part: it is damaged"):
                decode_image(damaged, "part")


@pytest.mark.parametrize("format", ["JPEG", "WEBP"])
def test_xmp_turns_neither_a_file_nor_a_pillow_image(format):
    encoded = encode(noise(0), format, xmp=b'<rdf:Description tiff:Orientation="6"/>')
    image = Image.open(io.BytesIO(encoded))
    assert image.getexif()[0x0112] == 6
    assert as_pixels(encoded, "photo").shape == as_pixels(image, "photo").shape == (12, 16, 3)
    assert turned_size(*stored_shape(encoded, "photo")) == (12, 16)


SOUND = {
    "5 bands of 16-bit integers": (IMAGES / "five_bands.tif").read_bytes(),
    "JPEG of 12 bits": imagecodecs.jpeg8_encode(np.full((8, 8), 4000, np.uint16), bitspersample=12),
    "RAW": encode(noise(0), "TIFF", tiffinfo={50706: b"\1\4\0\0"}),
    "video": b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom" + bytes(64),
    "JPEG XL": b"\xff\x0a" + bytes(64),
    "DICOM": bytes(128) + b"DICM" + bytes(64),
    "web page": b"\n<!DOCTYPE html><title>404</title>",
    "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("kind", SOUND)
def test_what_cannot_be_read_is_named_for_what_it_is(kind):
    with pytest.raises(DataError, match=f"cannot decode thing: .*{kind}") as refusal:
        decode_image(SOUND[kind], "thing", rules=PixelRules((0, 4095)))
    assert "damaged" not in str(refusal.value)
