import numpy as np
import pytest
import torch
from image_sets import encode, make_classes, noise
from PIL import Image
from torchvision.datasets import ImageFolder

from visgraft.core.errors import DataError
from visgraft.data.images.decode import decode_image
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.screening import fingerprint, screen

PIXELS = noise(0, 3, 4)
PLANES = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.mark.parametrize("image", [PIXELS, PLANES, PLANES / 255, Image.fromarray(PIXELS), encode(PIXELS)], ids=type)
def test_each_usual_form_of_an_image_gives_the_same_pixels(image):
    dataset = open_dataset([(image, torch.tensor(1)), {"image": image, "label": np.int64(0)}])
    assert (dataset.classes, dataset.labels.tolist()) == (["0", "1"], [1, 0])
    assert dataset[0].image.flags.c_contiguous and dataset.stamp(0) is None
    np.testing.assert_array_equal(dataset[0].image, PIXELS)
    np.testing.assert_array_equal(decode_image(dataset.encoded(1), "item"), PIXELS)


def test_grey_fills_all_channels_and_names_are_sorted():
    dataset = open_dataset([(PIXELS[..., 0], "dog"), (PLANES[:1], "cat")])
    assert (dataset.classes, dataset.labels.tolist()) == (["cat", "dog"], [1, 0])
    for sample in dataset:
        np.testing.assert_array_equal(sample.image, PIXELS[..., [0, 0, 0]])


def test_a_torchvision_dataset_keeps_its_classes_without_being_read_through(tmp_path):
    reads = []
    folder = ImageFolder(make_classes(tmp_path, 30), transform=lambda image: reads.append(1) or image)
    assert open_dataset(folder).classes == ["cat", "dog"] and len(reads) <= 16
    assert list(map(len, open_splits(folder))) == [48, 12]
    part = open_dataset(torch.utils.data.Subset(folder, [59, 0]))
    assert (part.classes, part.labels.tolist()) == (["cat", "dog"], [1, 0])
    turned = open_dataset(ImageFolder(tmp_path, target_transform=lambda label: 1 - label))
    assert (turned.classes, turned[0].label) == (["0", "1"], 1)


def test_targets_that_disagree_with_an_item_are_found_by_the_check():
    class Items(list):
        targets = [0] * 100

    with pytest.raises(DataError, match=r"item 1 of the Items dataset has the label 1, but had 0"):
        screen(open_dataset(Items((PIXELS, int(index == 1)) for index in range(100))))


def test_the_fingerprint_follows_the_pixels_unless_they_are_random():
    class Random(list):
        rng = np.random.default_rng(0)

        def __getitem__(self, index):
            return noise(self.rng.integers(1000)), 0

    assert fingerprint(open_dataset([(noise(1), 0)])) != fingerprint(open_dataset([(noise(2), 0)]))
    assert fingerprint(open_dataset(Random([0, 0]))) == fingerprint(open_dataset(Random([0, 0])))


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "is empty"),
        ([PIXELS], "item 0 .* not a pair"),
        ([(PIXELS, {"boxes": []})], "class number or a name"),
        ([(PIXELS, torch.zeros(2, 2))], "class number or a name"),
        ([(PIXELS, 0), (PIXELS, -1)], "item 1 .* the label -1"),
        ([(PIXELS, 0), (PIXELS, "cat")], "both names and numbers"),
        ([(PLANES / 255 - 0.5, 0)], "Take normalisation out"),
        ([(PLANES[None], 0)], r"shape \(1, 3, 3, 4\)"),
    ],
)
def test_items_of_another_form_are_refused(items, message):
    with pytest.raises(DataError, match=message):
        open_dataset(items)[0]
