from dataclasses import replace

import numpy as np
import pytest
import torch
from image_sets import noise

from visgraft import Sample, VisgraftError, open_dataset
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint, screen
from visgraft.data.shapes import aspect_ratios

PIXELS = noise(0, 6, 12)
BOXED = Sample("a", PIXELS, boxes=[[1, 1, 20, 4], [2, 2, 2, 5]], box_labels=[2, 0], masks=torch.ones(2, 6, 12))


def test_boxes_are_cleaned_as_those_of_a_file_are():
    first = replace(BOXED, extras={"answer": 4}, box_extras={"ids": ["x", "y"]})
    dataset = open_dataset([first, Sample("b", noise(1, 8, 4), boxes=[], box_labels=[], masks=[])])
    assert (dataset.classes, dataset.labels, dataset.key(1)) == (["0", "1", "2"], None, "b")
    assert "1 zero-area box" in dataset.notes[0] and aspect_ratios(dataset).tolist() == [2, 0.5]
    assert (dataset.annotation(0).box_labels.tolist(), dataset.annotation(0).size) == ([2, 0], (6, 12))
    for sample in (dataset[0], dataset.sample(0, PIXELS)):
        assert (sample.boxes.tolist(), sample.box_labels.tolist()) == ([[1, 1, 12, 4]], [2])
        assert (sample.masks.shape, sample.masks.dtype) == ((1, 6, 12), bool)
        assert (sample.extras, sample.box_extras) == ({"answer": 4}, {"ids": ["x"]})
    assert (dataset[1].boxes.shape, dataset[1].masks.shape) == ((0, 4), (0, 8, 4))


def test_samples_are_split_and_checked_under_their_own_class_names():
    class Items(list):
        classes = ("cat", "dog", "owl")

    train, val = open_splits(Items(replace(BOXED, key=str(number)) for number in range(10)))
    assert (len(train), len(val), val.classes) == (8, 2, ["cat", "dog", "owl"])
    screen(train)
    assert fingerprint(train) != fingerprint(val)


def test_samples_with_labels_make_a_dataset_to_classify():
    dataset = open_dataset([Sample("x", PIXELS, "dog", text="a dog"), Sample("y", PIXELS[..., 0], "cat")])
    assert (dataset.classes, dataset.labels.tolist(), dataset.annotation(0)) == (["cat", "dog"], [1, 0], None)
    assert (dataset[0].label, dataset[0].text, dataset.image(1).shape) == (1, "a dog", (6, 12, 3))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((PIXELS, 0), "item 1 .* Return Samples throughout"),
        (Sample("b", PIXELS), "only one has boxes"),
        (replace(BOXED, boxes=[1, 1, 2, 2]), r"boxes of shape \(4,\)"),
        (replace(BOXED, boxes=[[1, 1, np.nan, 2]] * 2), "item 1 .* coordinate is nan"),
        (replace(BOXED, box_labels=[1]), "box_labels has 1 entries"),
        (replace(BOXED, box_labels=["cat", "dog"]), "one class number a box"),
        (replace(BOXED, box_labels=[1, -1]), "item 1 .* the label -1"),
        (replace(BOXED, masks=np.ones((2, 12, 6))), "masks of shape"),
    ],
)
def test_a_malformed_sample_is_named(item, message):
    with pytest.raises(VisgraftError, match=message):
        open_dataset([BOXED, item])
