import io

import numpy as np
import pytest
from image_sets import encode, make_classes, noise
from PIL import Image, ImageOps

from visgraft import Sampler, VisgraftError, open_dataset
from visgraft.data.images import header
from visgraft.data.images.decode import decode_image
from visgraft.data.images.files import ImageFiles
from visgraft.data.shapes import aspect_ratios


@pytest.mark.parametrize("orientation", [None, 3, 6])
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_ratio_is_that_of_the_upright_image(tmp_path, monkeypatch, kind, orientation):
    exif = Image.Exif()
    if orientation:
        exif[0x0112] = orientation
    (tmp_path / "cat").mkdir()
    Image.new("RGB", (30, 20)).save(path := tmp_path / "cat" / f"a.{kind.lower()}", exif=exif)
    if kind != "TIFF":
        monkeypatch.setattr(header, "decode_stored", None)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes())))
    assert aspect_ratios(open_dataset(tmp_path)).tolist() == [upright.width / upright.height]


def test_headers_agree_with_the_decoder_on_unusual_files(shared_data):
    files = [path for path in (shared_data / "images").rglob("*") if path.suffix in (".jpg", ".png", ".webp", ".mpo")]
    assert len(files) > 20
    for path in files:
        size = header.turned_size(*header.stored_shape(path.read_bytes(), path.name))
        assert size == decode_image(path.read_bytes(), path.name).shape[:2], path.name


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "cat").mkdir()
    (tmp_path / "cat" / "a.png").write_bytes(b"nothing")
    with pytest.raises(VisgraftError, match=r"cannot decode .*a\.png"):
        aspect_ratios(open_dataset(tmp_path))


def padded_pixels(aspects, sampler, epoch):
    """With the shorter side at 480 and the longer capped at 800."""
    sizes = np.stack([np.ones_like(aspects), aspects], axis=1)
    sizes = np.rint(sizes * np.minimum(480 / sizes.min(1), 800 / sizes.max(1))[:, None])
    return sum(len(part) * sizes[part].max(0).prod() - sizes[part].prod(1).sum() for part in sampler.batches(epoch))


@pytest.mark.parametrize("shuffle", [True, False])
def test_grouping_halves_the_padding_of_coco(shared_data, shuffle):
    dataset = open_dataset(shared_data / "coco")
    aspects = aspect_ratios(dataset)
    stated = [dataset.annotation(index).size for index in range(len(dataset))]
    assert aspects.tolist() == [width / height for height, width in stated]
    plain, grouped = Sampler(dataset, 8, shuffle=shuffle), Sampler(dataset, 8, shuffle=shuffle, aspects=aspects)
    for epoch in range(20):
        assert padded_pixels(aspects, grouped, epoch) <= padded_pixels(aspects, plain, epoch) / 2


def test_the_shapes_of_many_images_are_remembered_until_they_change(tmp_path, monkeypatch):
    data, read, image_size = open_dataset(make_classes(tmp_path)), [], ImageFiles.image_size
    expected = aspect_ratios(data).tolist()
    monkeypatch.setattr("visgraft.data.shapes._REMEMBERED_FROM", 0)
    monkeypatch.setattr(ImageFiles, "image_size", lambda self, index: read.append(index) or image_size(self, index))
    assert aspect_ratios(data).tolist() == expected
    (tmp_path / data.key(0)).write_bytes(encode(noise(0, 10, 30)))
    assert aspect_ratios(data).tolist() == [3, *expected[1:]] and read[len(data) :] == [0]
