"""A run knows its data by a fingerprint, and validates on a part that it never stores. Neither may ever change."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from pin_support import DETECTOR, FIXTURES, pairs, pixels, record_of, samples_with_boxes

import visgraft
from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint

COLUMNS = {"path_column": "Datei", "label_column": "Art", "split_column": "Teil"}
WITH_LABELS = [
    "folder", "split_folder", "table.csv", "tsv/bare.tsv", "tsv/linelist.yaml", "tsv/captions.yaml",
]  # fmt: skip
WITH_BOXES = [
    "coco.json", "split_coco", "mdetr.json", "voc", "tsv/boxes.yaml", "tsv/grounding.yaml", "packed_coco",
    "packed_mdetr",
]  # fmt: skip


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A copy, since opening a TSV file writes its index."""
    return shutil.copytree(FIXTURES / "data_v1", tmp_path_factory.mktemp("pins") / "data")


def identity(data, out, *, has_boxes=False, val=None, **settings):
    """What a run on `data` stores about it."""
    model = (DETECTOR if has_boxes else {"name": "training_support:tiny"}) | {"pretrained": False}
    config = {"model": model, "data": settings, "image_size": 16, "seed": 0, "device": "cpu", "workers": 0}
    record = record_of(data, out, config=config, val=val)
    return {split: [record["counts"][split], record["fingerprints"][split]] for split in ("train", "val")}


def held_out(data, **options):
    validation = visgraft.open_dataset(data, "val", **options)
    return {"classes": validation.classes, "held out": [sample.key for sample in validation]}


@pytest.mark.parametrize("name", WITH_LABELS + WITH_BOXES)
def test_files(files, tmp_path, pinned, name):
    found = identity(files / name, tmp_path, has_boxes=name in WITH_BOXES) | held_out(files / name)
    assert found == pinned(found)


@pytest.mark.parametrize("name", ["folder", "split_folder", "tsv/linelist.yaml", "coco.json", "mdetr.json", "voc"])
def test_a_new_pack(files, tmp_path, pinned, name):
    visgraft.data.pack_dataset(files / name, tmp_path / "pack", shards=2)
    found = identity(tmp_path / "pack", tmp_path / "run", has_boxes=name in WITH_BOXES)
    assert found == pinned(found)


def test_a_table_with_its_own_columns(files, tmp_path, pinned):
    found = identity(files / "split_table.csv", tmp_path, **COLUMNS) | held_out(files / "split_table.csv", **COLUMNS)
    assert found == pinned(found)


@pytest.mark.parametrize("name", ["folder", "tsv/linelist.yaml", "coco.json"])
def test_another_fraction(files, tmp_path, pinned, name):
    found = identity(files / name, tmp_path, has_boxes=name in WITH_BOXES, val_fraction=0.5)
    found |= held_out(files / name, val_fraction=0.5)
    assert found == pinned(found)


@pytest.mark.parametrize(("name", "val"), [("tsv/bare.tsv", "tsv/linelist.yaml"), ("voc", "split_coco")])
def test_validation_data_that_numbers_its_classes_otherwise(files, tmp_path, pinned, name, val):
    found = identity(files / name, tmp_path, has_boxes=name in WITH_BOXES, val=files / val)
    assert found == pinned(found)


def test_skipped_images(files, tmp_path, pinned):
    folder = shutil.copytree(files / "folder", tmp_path / "data")
    (folder / "cat/z.png").write_bytes((folder / "cat/z.png").read_bytes()[:50])
    found = identity(folder, tmp_path / "run", on_error="skip")
    assert found == pinned(found)


def test_the_demo(pinned):
    """Its fingerprint depends on Pillow's encoder."""
    found = held_out("demo")
    assert found == pinned(found)


class Named(list):
    classes = ("zebra", "ant", "owl")


def captioned(sample):
    more = {"extras": {"answer": "left"}, "box_extras": {"track": np.array([41])}}
    return replace(sample, text=f"the left {sample.key}", spans=[[(4, 8)]], **more)


def with_mask(sample):
    return replace(sample, masks=sample.image[None, :, :, 0] == 250)


OWN_WITH_LABELS = {
    "arrays": lambda: pairs(12),
    "more than are probed": lambda: pairs(150),
    "named classes": lambda: Named(pairs(12)),
    "numbers with gaps": lambda: [(image, label * 5 + 2) for image, label in pairs(12)],
    "pillow and names": lambda: [(Image.fromarray(image), Named.classes[label]) for image, label in pairs(12)],
    "tensors": lambda: [(torch.tensor(image).permute(2, 0, 1), torch.tensor(label)) for image, label in pairs(12)],
    "floats in mappings": lambda: [{"image": image / 255, "label": label} for image, label in pairs(12)],
    "bytes": lambda: [
        (path.read_bytes(), path.parent.name) for path in sorted(FIXTURES.glob("data_v1/folder/*/[0-9].png"), key=str)
    ],
    "samples": lambda: [visgraft.Sample(f"own {number}", pixels(number), number % 3) for number in range(12)],
}
OWN_WITH_BOXES = {
    "boxes": lambda: samples_with_boxes(10),
    "boxes of named classes": lambda: Named(samples_with_boxes(10)),
    "boxes and captions": lambda: list(map(captioned, samples_with_boxes(10))),
    "boxes and masks": lambda: list(map(with_mask, samples_with_boxes(10))),
}


@pytest.mark.parametrize("name", OWN_WITH_LABELS | OWN_WITH_BOXES)
def test_own_datasets(tmp_path, pinned, name):
    data = (OWN_WITH_LABELS | OWN_WITH_BOXES)[name]()
    if name == "more than are probed":  # These patterns repeat, and a new run keeps near-copies on one side.
        parts = dict(zip(("train", "val"), open_splits(data, **as_read_before(1, None)), strict=True))
        found = {split: [len(part), fingerprint(part)] for split, part in parts.items()}
        found |= {"classes": parts["val"].classes, "held out": parts["val"].key_list()}
    else:
        found = identity(data, tmp_path, has_boxes=name in OWN_WITH_BOXES) | held_out(data)
    assert found == pinned(found)
