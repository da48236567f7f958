"""Masks in a user's own dataset, and in shards."""

import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from mask_support import class_map, encoded, expected, make_pairs, maps_of, photo, save, with_palette
from PIL import Image
from torchvision import tv_tensors
from torchvision.datasets import VOCSegmentation

from visgraft import Sample, open_dataset
from visgraft.core.errors import DataError
from visgraft.data.formats.table import read_splits


def with_void(number):
    return np.array([0, 1, 255], np.uint8)[class_map(number)]


@pytest.mark.parametrize(
    ("item", "numbers"),
    [
        (lambda n: (photo(n), class_map(n)), (0, 1, 2)),
        (lambda n: (photo(n), tv_tensors.Mask(Image.fromarray(with_void(n)))), (0, 1, -1)),
        (lambda n: (photo(n), torch.tensor(class_map(n, 2)).float()), (0, 1)),
        (lambda n: (photo(n), class_map(n, 2) * 255), (0, 1)),
        (lambda n: (photo(n), class_map(n, 2) > 0), (0, 1)),
        (lambda n: {"image": photo(n), "mask": np.array([0, 1, -100])[class_map(n)]}, (0, 1, -1)),
        (lambda n: Sample(str(n), photo(n), class_map=class_map(n)), (0, 1, 2)),
    ],
)
def test_items_with_masks(item, numbers):
    data = open_dataset([item(number) for number in (1, 2, 3)])
    assert (data.task, len(data.classes), maps_of(data)) == ("segment", max(numbers) + 1, expected(classes=numbers))
    assert (data.class_map(1) == data[1].class_map).all()


def test_a_value_of_items_may_be_unlabelled():
    data = open_dataset([(photo(number), class_map(number)) for number in (1, 2, 3)], unlabelled=0)
    assert (data.classes, maps_of(data)) == (["1", "2"], expected(classes=(-1, 0, 1)))


@pytest.mark.parametrize(
    ("mask", "cause"),
    [(class_map(1) / 255, "ToTensor"), (photo(1), "no colours"), (class_map(1)[:9], r"shape \(9, 32\)")],
)
def test_items_with_bad_masks_are_named(mask, cause):
    with pytest.raises(DataError, match=f"item 1 .*{cause}"):
        open_dataset([(photo(1), class_map(1)), (photo(2), mask)])


def test_voc_is_read_as_torchvision_reads_it(tmp_path):
    root = tmp_path / "VOCdevkit/VOC2012"
    palette = np.random.default_rng(0).integers(0, 256, (256, 3))
    make_pairs(
        root, (1, 2, 3), "JPEGImages/{}.jpg", "SegmentationClass/{}.png", lambda n: with_palette(with_void(n), palette)
    )
    save(root / "ImageSets/Segmentation/train.txt", "1\n3\n")
    save(root / "ImageSets/Segmentation/val.txt", "2\n")
    theirs = open_dataset(VOCSegmentation(tmp_path))
    assert maps_of(theirs) == maps_of(open_dataset(tmp_path, "train")) == expected((1, 3), (0, 1, -1))


def write_rows(path, numbers, column, mask=class_map):
    path.parent.mkdir(exist_ok=True)
    cells = {"image": [encoded(photo(n)) for n in numbers], column: [mask and encoded(mask(n)) for n in numbers]}
    pq.write_table(pa.table({name: pa.array(each, pa.binary()) for name, each in cells.items()}), path)
    return path


def test_parquet_with_a_column_of_masks(tmp_path):
    write_rows(tmp_path / "data/train-0.parquet", (1, 2, 3), "annotation")
    write_rows(tmp_path / "data/test-0.parquet", (4,), "annotation", None)
    save(tmp_path / "id2label.json", '{"0": "unlabeled", "1": "road", "2": "car"}')
    splits = read_splits(tmp_path)
    assert (splits["train"].classes, maps_of(splits["train"])) == (["road", "car"], expected(classes=(-1, 0, 1)))
    assert (splits["test"].truth, splits["train"].notes) == (None, [])


def test_a_second_image_of_another_name_asks_for_the_task(tmp_path):
    with pytest.raises(DataError, match=r"'depth'.*--task segment"):
        open_dataset(path := write_rows(tmp_path / "rows.parquet", (1, 2, 3), "depth"))
    assert (
        maps_of(open_dataset(path, task="segment")) == maps_of(open_dataset(path, label_column="depth")) == expected()
    )


def test_webdataset_with_masks(tmp_path):
    (tmp_path / "shards").mkdir()
    for name, numbers in (("a", (1, 2)), ("b", (3,))):
        with tarfile.open(tmp_path / f"shards/{name}.tar", "w") as shard:
            for file in make_pairs(tmp_path / name, numbers, "{}.jpg", "{}.mask.png").iterdir():
                shard.add(file, file.name)
    data = open_dataset(tmp_path / "shards")
    assert (data.format, maps_of(data)) == ("webdataset", expected())
