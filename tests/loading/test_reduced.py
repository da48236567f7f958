import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import visgraft
from visgraft import Loader
from visgraft import augment as A
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.data.images.survey import Survey
from visgraft.inference.images import GivenImages

PIPELINE = A.Pipeline([A.HorizontalFlip(), A.Resize(100, max_size=166)])
SIZE = (1051, 1603)


@pytest.fixture(scope="module")
def photos_with_boxes(tmp_path_factory):
    """One picture: plain, turned by EXIF with its box drawn upright or as stored, and as a PNG."""
    folder = tmp_path_factory.mktemp("large")
    upright = Image.new("RGB", SIZE[::-1])
    upright.paste("white", (800, 100, 1400, 500))
    turned, exif = upright.transpose(Image.Transpose.ROTATE_90), Image.Exif()
    exif[0x0112] = 6
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "a"}]}
    files = {"0.jpg": (upright, upright), "1.jpg": (turned, upright), "2.jpg": (turned, turned)}
    for number, (name, (stored, seen)) in enumerate((files | {"3.png": (upright, upright)}).items()):
        stored.save(folder / name, exif=exif if stored is turned else b"")
        left, top, right, bottom = seen.getbbox()
        content["images"].append({"id": number, "file_name": name, "height": seen.height, "width": seen.width})
        box = [left, top, right - left, bottom - top]
        content["annotations"].append({"id": number, "image_id": number, "category_id": 1, "bbox": box})
    (folder / "boxes.json").write_text(json.dumps(content))
    return visgraft.open_dataset(folder / "boxes.json")


def first_batch(dataset, **options):
    loader = Loader(dataset, PIPELINE, 4, shuffle=False, workers=0, pad=True, **options)
    return next(loader.epoch(0)), loader.cached_bytes


def test_large_photos_are_decoded_smaller_and_keep_their_boxes_and_size(photos_with_boxes):
    reduced, used = first_batch(photos_with_boxes, cache="memory")
    whole, all_bytes = first_batch(photos_with_boxes, cache="memory", reduce_large=False)
    assert used / all_bytes == pytest.approx((3 / 4 + 1) / 4, abs=0.01)
    assert 0 < (reduced.images.float() - whole.images.float()).abs().mean() < 0.5
    for ours, theirs in zip(reduced.targets, whole.targets, strict=True):
        assert ours["original_size"] == theirs["original_size"] == SIZE
        torch.testing.assert_close(ours["boxes"], theirs["boxes"])
    assert torch.equal(first_batch(photos_with_boxes, cache="off")[0].images, reduced.images)


def test_files_given_for_prediction_are_seen_as_in_a_dataset(photos_with_boxes):
    paths = [Path(photos_with_boxes.source).with_name(f"{index}.jpg") for index in range(3)]
    given, _ = first_batch(GivenImages([*paths, np.zeros((*SIZE, 3), np.uint8)], photos_with_boxes.pixel_rules))
    assert torch.equal(given.images[:3], first_batch(photos_with_boxes)[0].images[:3])
    assert [target["original_size"] for target in given.targets] == [SIZE] * 4


def test_the_first_releases_detectors_see_every_pixel(photos_with_boxes):
    old, _ = first_batch(photos_with_boxes.with_survey(Survey(FIRST_RULES)))
    assert torch.equal(old.images, first_batch(photos_with_boxes, reduce_large=False)[0].images)
