"""A set's scale and ground, told from its images."""

import io
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_sets import encode, noise
from PIL import Image
from pixel_support import IMAGES, drawing, ramp, save_classes

import visgraft
from visgraft import augment, open_dataset
from visgraft.core.errors import ConfigError, DataError
from visgraft.data import PixelRules, pack_dataset
from visgraft.data.images import depth
from visgraft.data.images.decode import decode_image
from visgraft.data.images.pixels import as_pixels
from visgraft.data.open import open_splits
from visgraft.data.views import Joined

Y, X = np.mgrid[:8, :16]
TWELVE_BITS = np.dstack([X * 273, Y * 585, 4095 - X * 273])


def labelled(images):
    return open_dataset([(image, number % 2) for number, image in enumerate(images)])


def greys(dataset):
    return sorted((int(sample.image.min()), int(sample.image.max())) for sample in dataset)


@pytest.mark.parametrize("name", sorted(path.name for path in IMAGES.glob("*12*")))
def test_twelve_bits_as_other_libraries_write_them_run_from_black_to_white(tmp_path, name):
    shutil.copy(IMAGES / name, tmp_path)
    dataset = open_dataset(tmp_path)
    expected = np.rint(TWELVE_BITS * 255 / 4095)[..., [0, 1, 2] if "rgb" in name else [0, 0, 0]]
    np.testing.assert_array_equal(dataset[0].image, expected)
    with Image.open(IMAGES / name) as image:
        np.testing.assert_array_equal(as_pixels(image, name, rules=dataset.pixel_rules), expected)


@pytest.mark.parametrize("name", ["grey12_declared.tif", "grey16_white_is_zero.tif"])
def test_a_tiff_alone_is_read_as_its_tags_say(name):
    np.testing.assert_array_equal(decode_image((IMAGES / name).read_bytes(), name)[..., 0], X * 17)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_values_that_fill_most_of_a_depth_get_its_scale(tmp_path, bits):
    top = 2**bits - 1
    dataset = open_dataset(save_classes(tmp_path, [ramp(0.2 * top, 0.4 * top), ramp(0.4 * top, 0.8 * top)]))
    np.testing.assert_allclose(greys(dataset), [(51, 102), (102, 204)], atol=1)


@given(st.integers(0, 60000), st.integers(60, 2500))
def test_a_narrow_band_gets_contrast_and_warm_stays_brighter(low, span):
    cool, warm = greys(labelled([ramp(low, low + span), ramp(low + span, low + 2 * span)]))
    assert cool[1] == warm[0] and warm[1] - cool[0] >= 110


def test_negative_values_are_kept_apart(tmp_path):
    scans = [ramp(-1000, 0, np.int32), ramp(0, 1000, np.int32)]
    np.testing.assert_allclose(
        greys(open_dataset(save_classes(tmp_path, scans, ".tif"))), [(12, 128), (128, 243)], atol=9
    )


def test_hot_pixels_and_a_saturated_frame_do_not_set_the_scale():
    frames = [ramp(0, 4000) for _ in range(60)]
    for frame in frames:
        frame[5, 5] = 65535
    frames[7][:] = 65535
    assert labelled(frames).pixel_rules.levels == (0, 4095)


def test_a_small_warm_thing_is_not_clipped():
    frame = np.tile(ramp(30000, 30100), (8, 8))
    frame[10:14, 10:14], frame[20:24, 20:24] = 31000, 32000
    image = labelled([frame, frame])[0].image
    assert image[0, 0, 0] < image[11, 11, 0] < image[21, 21, 0] < 255


def test_images_of_8_bits_beside_deep_ones_stay_as_they_are(tmp_path):
    dataset = open_dataset(save_classes(tmp_path, [noise(0), ramp(0, 4095)]))
    np.testing.assert_array_equal(dataset[0].image, noise(0))
    assert dataset[1].image.max() == 255


@pytest.fixture
def bright_and_dim(tmp_path):
    save_classes(tmp_path / "set/train", [ramp(0, 4095)] * 4)
    save_classes(tmp_path / "set/val", [ramp(0, 1023)] * 2)
    return tmp_path / "set"


def test_every_split_gets_the_scale_of_the_training_images(bright_and_dim):
    root = bright_and_dim
    assert greys(open_dataset(root / "val")) == [(0, 255)] * 2
    rules = open_dataset(root, "train").pixel_rules
    for val in (
        open_dataset(root, "val"),
        open_splits(root)[1],
        open_splits(root / "train", root / "val")[1],
        open_splits(root / "train", open_dataset(root / "val"))[1],
        open_dataset(root / "val", pixel_rules=rules),
        pickle.loads(pickle.dumps(open_dataset(root, "val"))),
    ):
        assert greys(val) == [(0, 64)] * 2
    for whole in (open_dataset(root), Joined([open_dataset(root / "val"), open_dataset(root / "train")], "both")):
        assert greys(whole) == [(0, 64)] * 2 + [(0, 255)] * 4


def test_an_archive_gets_the_scale_of_its_folder(bright_and_dim, tmp_path):
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for path in bright_and_dim.rglob("*.png"):
            archive.write(path, path.relative_to(bright_and_dim))
    assert greys(open_dataset(tmp_path / "set.zip", "val")) == [(0, 64)] * 2


@pytest.mark.parametrize("cache", ["off", "memory", "disk"])
def test_a_loader_gives_the_same_pixels_through_any_cache(bright_and_dim, cache):
    dataset = open_dataset(bright_and_dim, "val")
    for each, white in ((dataset, 64), (open_dataset(dataset, pixel_rules=PixelRules((0, 2047))), 127)):
        loader = visgraft.Loader(each, augment.Pipeline([]), 2, workers=2, cache=cache)
        assert [batch.images.max().item() for epoch in range(2) for batch in loader.epoch(epoch)] == [white] * 2


@pytest.mark.parametrize("max_side", [None, 16])
def test_a_pack_keeps_the_rules_even_if_its_images_no_longer_show_them(bright_and_dim, tmp_path, max_side):
    pack_dataset(bright_and_dim, tmp_path / "pack", max_side=max_side)
    val = open_dataset(tmp_path / "pack/val.yaml")
    assert val.pixel_rules == PixelRules((0, 4095))
    np.testing.assert_allclose(greys(val), [(0, 64)] * 2, atol=3)

    (yaml := tmp_path / "pack/val.yaml").write_text(yaml.read_text().replace("4095", "-1"))
    with pytest.raises(DataError, match=r"val\.yaml.*levels"):
        open_dataset(yaml)


def test_a_users_samples_get_one_scale():
    samples = [visgraft.Sample(str(top), Image.fromarray(ramp(0, top)), top % 2) for top in (1024, 4095)]
    assert greys(open_dataset(samples)) == [(0, 64), (0, 255)]


@pytest.mark.parametrize(("levels", "top"), [(None, 4095), ((0, 4095), 65535), ((30000, 31000), 4095)])
def test_images_on_another_scale_are_pointed_out_once(monkeypatch, caplog, levels, top):
    monkeypatch.setattr(depth, "_warned", set())
    for name, values in (("fine", ramp(*levels or (0, 65535))), ("odd", ramp(0, top)), ("next", ramp(0, top))):
        decode_image(encode(values), name, rules=PixelRules(levels))
    assert [message.split()[0] for message in caplog.messages] == ["odd"]


@pytest.mark.parametrize("rules", [{"levels": (5, 5)}, {"levels": (0.0, 0.5)}, {"levels": 9}, {"ground": 256}])
def test_rules_that_cannot_work_are_refused(rules):
    with pytest.raises(ConfigError, match=next(iter(rules))):
        PixelRules(**rules)


def contrast(pixels):
    return np.abs(pixels[12, 12].astype(int) - pixels[0, 0]).max()


COLOURS = st.one_of(st.integers(0, 255).map(lambda grey: (grey,) * 3), st.tuples(*[st.integers(0, 255)] * 3))


@given(st.lists(COLOURS, min_size=2, max_size=6), COLOURS)
def test_a_drawing_of_any_colour_stays_visible(colours, hidden):
    dataset = labelled([encode(drawing(colour, (*hidden, 0))) for colour in colours])
    assert all(contrast(sample.image) > 32 for sample in dataset)


@pytest.mark.parametrize(
    ("suffix", "mode"), [(".png", "LA"), (".png", "P"), (".gif", "RGBA"), (".webp", "RGBA"), (".tif", "RGBA")]
)
def test_black_and_white_drawings_share_a_ground_so_that_it_tells_nothing(tmp_path, suffix, mode):
    dataset = open_dataset(save_classes(tmp_path, [drawing(each).convert(mode) for each in ("white", "black")], suffix))
    assert [sample.image[0, 0].tolist() for sample in dataset] == [[128] * 3] * 2
    assert all(contrast(sample.image) > 100 for sample in dataset)


def test_the_white_part_of_a_drawing_stays_visible():
    (logo := drawing("white")).paste("red", (6, 6, 19, 9))
    assert contrast(labelled([logo, logo])[0].image) > 100


def test_dark_drawings_and_photos_with_clear_corners_keep_the_white_ground():
    (photo := Image.new("RGBA", (32, 24), "white")).putpixel((0, 0), (0, 0, 0, 0))
    assert labelled([drawing("navy"), photo]).pixel_rules == PixelRules()


@pytest.mark.parametrize("infrared", [ramp(20, 140, np.uint8), ramp(0, 255, np.uint8)])
def test_a_fourth_band_is_transparency_only_if_it_says_so(infrared):
    bands = np.dstack([noise(0, 24, 32), infrared])
    undeclared = encode(Image.frombytes("CMYK", (32, 24), bands.tobytes()), "TIFF", tiffinfo={262: 2})
    for image in (undeclared, Image.open(io.BytesIO(undeclared)), bands):
        np.testing.assert_array_equal(as_pixels(image, "field"), bands[..., :3])
    share = infrared[..., None] / 255
    for declared in (encode(bands, "TIFF"), encode(bands)):
        np.testing.assert_allclose(as_pixels(declared, "glass"), bands[..., :3] * share + 255 * (1 - share), atol=1)
    assert as_pixels(np.array(drawing("black")), "logo")[0, 0].tolist() == [255] * 3
