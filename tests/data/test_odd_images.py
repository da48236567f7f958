"""The files of instruments and maps, images that could come out blank, and one result by every route."""

import io
import shutil

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_sets import encode, noise
from PIL import Image
from pixel_support import IMAGES, drawing, ramp, save_classes, tiff

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.data import PixelRules, pack_dataset
from visgraft.data.formats.folder.dataset import open_folder_splits
from visgraft.data.formats.format import DataOptions
from visgraft.data.images.decode import decode_image
from visgraft.data.images.pixels import as_pixels

Y, X = np.mgrid[:8, :16]
SHARES = np.dstack([X / 15, Y / 7, 1 - X / 15])
GREY = SHARES[..., [0, 0, 0]]


def alone(image):
    return open_dataset([(image, 0), (image, 1)])[0].image


@pytest.mark.parametrize(
    ("name", "shares"),
    [
        ("gdal_uint8_three_bands", SHARES),
        ("gdal_uint16_four_bands", SHARES),
        ("gdal_uint16_planes_lzw", SHARES),
        ("gdal_10_bits", GREY),
        ("gdal_14_bits_deflate", SHARES),
        ("gdal_uint32", GREY),
        ("gdal_uint16_white_is_zero_big_endian", GREY),
        ("gdal_float32_big_endian_deflate", GREY),
        ("gdal_float64_three_bands", SHARES),
        ("gdal_uint8_lerc", GREY),
    ],
)
def test_gdals_files_run_from_black_to_white(name, shares):
    encoded = (IMAGES / f"{name}.tif").read_bytes()
    np.testing.assert_allclose(alone(encoded), shares * 255, atol=0.7)
    with pytest.raises(DataError, match="cut: it is damaged"):
        decode_image(encoded[:-20], "cut")


def test_signed_values_in_the_other_byte_order_are_not_swapped():
    path, rules = IMAGES / "gdal_int16_big_endian_deflate.tif", PixelRules((-1000, 2000))
    with Image.open(path) as image:
        for route in (path, image):
            np.testing.assert_allclose(as_pixels(route, "scan", rules=rules), GREY * 255, atol=0.6)
        image.load()
        with pytest.raises(DataError, match=r"scan .*Give its path"):
            as_pixels(image, "scan", rules=rules)


def test_a_model_of_the_first_release_still_refuses_what_it_refused():
    with pytest.raises(DataError, match="first release read no such TIFF"):
        as_pixels(IMAGES / "gdal_uint16_four_bands.tif", "map", rules=FIRST_RULES)


@pytest.mark.parametrize(("bits", "top"), [(16, 4095), (12, 4095), (16, 65535)])
def test_deep_colour_in_jpeg_2000(bits, top):
    encoded = imagecodecs.jpeg2k_encode(np.rint(SHARES * top).astype(np.uint16), bitspersample=bits, reversible=True)
    np.testing.assert_allclose(alone(bytes(encoded)), SHARES * 255, atol=0.7)


@pytest.mark.parametrize("name", ["gdal_no_data_int16", "gdal_no_data_uint16", "gdal_no_data_float32"])
def test_what_gdal_calls_no_data_is_black_and_sets_no_scale(name):
    pixels = alone(IMAGES / f"{name}.tif")[..., 0]
    assert pixels[:4].max() == 0
    np.testing.assert_allclose(pixels[4], np.linspace(0, 255, 16), atol=13)


@given(st.sampled_from([0, 65535]), st.integers(1, 20), st.sampled_from([np.s_[:], np.s_[2:-2]]))
def test_fill_that_no_tag_names_sets_no_scale(fill, rows, columns):
    frame = ramp(29000, 30500)
    frame[1 : 1 + rows, columns] = fill
    np.testing.assert_allclose(alone(encode(frame))[-1, :, 0], np.linspace(0, 255, 32), atol=13)


def test_a_dark_ground_near_the_scene_is_no_fill():
    frame = ramp(2000, 4000)
    frame[:8] = 0
    assert open_dataset([(frame, 0), (frame, 1)]).pixel_rules.levels == (0, 4095)


@pytest.mark.parametrize("format", ["PNG", "TIFF", None])
@pytest.mark.parametrize("opaque", [0, 1])
def test_a_fourth_band_that_would_hide_all_is_left_out(format, opaque):
    bands = np.dstack([noise(0), np.full((12, 16), opaque, np.uint8)])
    np.testing.assert_array_equal(alone(encode(bands, format) if format else bands), noise(0))


def test_opencvs_black_drawing_shows():
    pixels = alone(IMAGES / "opencv_black_drawing.tif")
    assert (pixels[0, 0, 0], pixels[12, 12, 0]) == (255, 0)


def test_infrared_with_a_wide_empty_border_is_no_transparency():
    bands = np.dstack([noise(0), noise(1)[..., 0]])
    bands[:8] = 0
    undeclared = encode(Image.frombytes("CMYK", (16, 12), bands.tobytes()), "TIFF", tiffinfo={262: 2})
    for image in (bands, undeclared):
        np.testing.assert_array_equal(alone(image), bands[..., :3])


def test_premultiplied_colours_are_not_darkened_twice():
    bands = np.full((4, 4, 4), (16384, 0, 32768, 32768), np.uint16)
    encoded = tiff(bands, photometric="rgb", extrasamples=[1])
    np.testing.assert_allclose(decode_image(encoded, "glass")[0, 0], (191, 127, 255), atol=1)


@pytest.mark.parametrize("name", ["1.heic", "1.HIF"])
def test_a_white_drawing_in_heic_shows(tmp_path, name):
    pytest.importorskip("pi_heif")
    shutil.copy(IMAGES / "white_drawing.heic", tmp_path / name)
    pixels = open_dataset(tmp_path)[0].image
    np.testing.assert_allclose([pixels[0, 0, 0], pixels[12, 12, 0]], [128, 255], atol=5)


def test_a_run_of_the_first_release_goes_on_without_hif_files(tmp_path):
    shutil.copy(IMAGES / "white_drawing.heic", save_classes(tmp_path, [noise(0), noise(1)]) / "a/1.HIF")
    counts = [len(*open_folder_splits(tmp_path, DataOptions(version=version)).values()) for version in (1, 2)]
    assert counts == [2, 3]


def test_deep_files_that_are_named_as_photos_get_their_scale(tmp_path):
    (tmp_path / "1.jpg").write_bytes(encode(ramp(0, 4095)))
    assert open_dataset(tmp_path)[0].image.max() == 255


@pytest.mark.parametrize("values", [ramp(0, 65535), ramp(0, 255, np.uint8), np.array(drawing("red"))])
def test_a_turned_tiff_is_upright_by_every_route_or_refused(tmp_path, values):
    (path := tmp_path / "turned.tif").write_bytes(tiff(values, extratags=[(274, "H", 1, 6)]))
    expected = np.rot90(as_pixels(values, "stored"), -1)
    (loaded := Image.open(io.BytesIO(path.read_bytes()))).load()
    with Image.open(path) as image:
        for route in (path, image, loaded):
            np.testing.assert_array_equal(as_pixels(route, "scan"), expected)
        image.load()
        if image.size != loaded.size:  # As in Pillow 13.
            with pytest.raises(DataError, match="Give its path"):
                as_pixels(image, "scan")


def with_border(values, fill):
    values[:8] = fill
    return tiff(values, extratags=[(42113, "s", 0, str(fill))])


SHRUNK = {
    "10 bits": encode(ramp(0, 1023)),
    "colour": bytes(imagecodecs.png_encode(np.dstack([ramp(0, 1023), ramp(1023, 0), ramp(0, 500)]))),
    "clear colour": bytes(imagecodecs.png_encode(np.dstack([ramp(0, 1023)] * 3 + [ramp(0, 65535)]))),
    "declared": tiff(ramp(0, 4095), bitspersample=12),
    "turned": tiff(ramp(-500, 500, np.int16), extratags=[(274, "H", 1, 6)]),
    "no data": with_border(ramp(0, 1023), 65535),
    "drawing": encode(Image.new("RGBA", (32, 24), (255, 255, 255, 100))),
}


@pytest.mark.parametrize("name", SHRUNK)
def test_a_shrunk_pack_can_still_be_read_by_a_models_rules(tmp_path, name):
    (tmp_path / "set/a").mkdir(parents=True)
    (tmp_path / "set/a/1.png").write_bytes(SHRUNK[name])
    pack_dataset(tmp_path / "set", tmp_path / "pack", max_side=16)
    for rules in (None, PixelRules((0, 4095), 64), PixelRules((100, 2000), 0)):
        loose, packed = (open_dataset(tmp_path / each, pixel_rules=rules)[0].image for each in ("set", "pack"))
        np.testing.assert_allclose(packed, Image.fromarray(loose).reduce(2), atol=2)
