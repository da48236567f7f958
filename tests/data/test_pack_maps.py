"""Packs of class maps."""

import shutil

import numpy as np
import pytest
import torch
from archive_support import pack
from box_support import IMAGE, coco, write_files
from pin_support import FIXTURES

from visgraft import open_dataset
from visgraft.core.errors import DataError
from visgraft.data import TsvFile, pack_dataset, write_tsv
from visgraft.data.open import open_splits
from visgraft.data.screening import examine


def source(root, count=12, kinds=3, objects=30):
    rng, names = np.random.default_rng(0), [f"{number}.png" for number in range(count)]
    entries = [
        (number % count, number % kinds, [], {"segmentation": [shape.tolist()], "iscrowd": int(number % 7 == 6)})
        for number, shape in enumerate(rng.uniform(0, 1, (objects, 6)) * ([80, 40] * 3))
    ]
    document = coco(names, entries, [(str(kinds - number), "") for number in range(kinds)])
    return write_files(root, dict.fromkeys(names, IMAGE) | {"a.json": document})


def contents(data):
    return data.task, data.classes, [(each.key, each.image.tobytes(), each.class_map.tobytes()) for each in data]


@pytest.mark.parametrize("shards", [1, 3])
def test_a_pack_has_the_same_maps_and_the_same_held_out_part(tmp_path, shards):
    pack_dataset(data := source(tmp_path / "set"), out := tmp_path / "pack", task="segment", shards=shards)
    expected = list(map(contents, open_splits(data, task="segment")))
    for path in (out, pack(out, "zip"), *([out / "data.tsv"] if shards == 1 else [])):
        assert list(map(contents, open_splits(path))) == expected
    assert "visgraft_format: 2" in (out / "data.yaml").read_text()


def test_a_run_knows_its_images_in_their_pack(tmp_path):
    pack_dataset(data := source(tmp_path / "set"), tmp_path / "pack", task="segment")
    known, packed = examine(open_dataset(data, task="segment")), examine(open_dataset(tmp_path / "pack"))
    assert packed.digests.tolist() == known.digests.tolist() and packed.contents.tolist() != known.contents.tolist()


def test_more_classes_in_an_image_than_a_byte_holds(tmp_path):
    pack_dataset(data := source(tmp_path / "set", 1, 400, 400), tmp_path / "pack", task="segment")
    assert contents(open_dataset(tmp_path / "pack")) == contents(open_dataset(data, task="segment"))


def test_shrunk_maps_take_the_nearest_pixel(tmp_path):
    pack_dataset(data := source(tmp_path / "set"), tmp_path / "pack", task="segment", max_side=34)
    for large, small in zip(open_dataset(data, task="segment"), open_dataset(tmp_path / "pack"), strict=True):
        values = torch.tensor(large.class_map)[None, None].double()
        expected = torch.nn.functional.interpolate(values, (17, 34), mode="nearest-exact")[0, 0]
        np.testing.assert_array_equal(small.class_map, expected)


def test_a_labelmap_in_another_order_keeps_each_pixels_name(tmp_path):
    pack_dataset(source(tmp_path / "set"), tmp_path / "pack", task="segment")
    before = open_dataset(tmp_path / "pack")
    (tmp_path / "pack/data.labelmap.tsv").write_text("\n".join(reversed(before.classes)))
    old, new = before.class_map(0), open_dataset(tmp_path / "pack").class_map(0)
    np.testing.assert_array_equal(new, np.where(old < 0, old, 3 - old))


def test_a_mask_that_is_not_its_rows_own_is_named(tmp_path):
    pack_dataset(source(tmp_path / "set"), tmp_path / "pack", task="segment")
    rows = list(TsvFile(tmp_path / "pack/data.tsv"))
    rows[1][1] = rows[0][1]
    del rows[2][1]
    write_tsv(rows, tmp_path / "pack/data.tsv")
    for index in (1, 2):
        with pytest.raises(DataError, match=rf"the mask in .*data\.tsv, row {index + 1}.*Pack the data again"):
            open_dataset(tmp_path / "pack")[index]


def test_format_2_still_opens(tmp_path):
    data = open_dataset(shutil.copytree(FIXTURES / "packed_v2/masks", tmp_path / "masks"))
    assert (data.task, data.classes) == ("segment", ["background", "ring", "disc"])
    assert [each.class_map.tolist() for each in data] == [[[2, 2, 0], [0, 0, -1]], [[0, 0, 0], [1, 0, 0]]]
