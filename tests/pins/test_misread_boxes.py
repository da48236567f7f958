"""Exports that the first release misread. Its runs on them hold that reading, so version 1 must repeat it."""

import pytest
from box_support import coco, voc, write_files
from pin_support import FIXTURES

from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint

PHOTOS = {f"{number}.png": (FIXTURES / "data_v1/voc/JPEGImages/0.png").read_bytes() for number in range(5)}
SIZE = {"width": 24, "height": 16}
CATEGORIES = [("all", "none"), ("cat", "all"), ("Cat", "all"), ("mouse", "all"), ("mouse", "device")]
TURNED = [(number, number % 4 + 1, [2, 3, 12, 6], {"attributes": {"rotation": 30}}) for number in range(5)] * 2
PHRASES = [(number, 0, [2, 3, 12, 6], {"tokens_positive": [[0, 1]]}) for number in range(15)]
OFFICIAL = "<source><annotation>PASCAL VOC2007</annotation></source>"
XML = voc(("cat", 2, 3, 14, 9), ("Cat", 5, 3, 5, 9), head=OFFICIAL)

EXPORTS = {
    "coco": {"_annotations.coco.json": coco(PHOTOS, TURNED, CATEGORIES, **SIZE)},
    "voc": {f"{number}.xml": XML for number in range(4)} | {"0.txt": "0 0.5 0.5 0.5 0.5"},
    "captions": {"a.json": coco([*PHOTOS] * 3, PHRASES, caption="a", **SIZE)},
}


@pytest.mark.parametrize("name", EXPORTS)
def test_version_1(tmp_path, pinned, name):
    data = write_files(tmp_path, PHOTOS | EXPORTS[name])
    train, val = open_splits(data, **as_read_before(1, None))
    found = {"classes": train.classes, "train": fingerprint(train), "val": fingerprint(val)}
    assert found == pinned(found)
    assert fingerprint(open_splits(data, format=train.format)[1]) != found["val"]


@pytest.mark.parametrize(("version", "scored"), [(1, [[2, 3, 24, 9]]), (2, [[2, 3, 30, 9], [30, 3, 40, 9]])])
def test_version_1_is_scored_on_clipped_boxes(tmp_path, version, scored):
    xml = voc(("cat", 2, 3, 30, 9), ("cat", 30, 3, 40, 9))
    _, val = open_splits(write_files(tmp_path, PHOTOS | {f"{n}.xml": xml for n in range(5)}), version=version)
    assert val.truth.as_scored(0, val.annotation(0).in_pixels((16, 24))).boxes.tolist() == scored
