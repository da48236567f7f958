from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.nn.functional import pad
from torch.utils.data import DataLoader

from visgraft import Sample, VisgraftError, open_dataset
from visgraft.core.padding import collate, pad_images, resize_masks, target_of

SIZES = st.tuples(st.integers(1, 15), st.integers(1, 15))
RGB = torch.arange(60, dtype=torch.uint8).reshape(3, 4, 5)
PIXELS = RGB.permute(1, 2, 0).numpy()


@given(st.lists(SIZES, min_size=1, max_size=4), st.integers(1, 8))
def test_each_image_is_padded_as_torch_pads_it(sizes, multiple):
    images = [torch.rand(3, *size) + 1 for size in sizes]
    batch = pad_images(images, multiple)
    height, width = batch.images.shape[2:]
    for side, needed in zip((height, width), np.max(sizes, axis=0), strict=True):
        assert side % multiple == 0 and 0 <= side - needed < multiple
    expected = torch.stack([pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])
    assert torch.equal(batch.images, expected) and torch.equal(batch.padding_mask, expected[:, 0] == 0)
    assert batch.sizes.tolist() == list(map(list, sizes))


def test_grey_fills_every_channel_and_floats_take_the_widest_type():
    grey = torch.rand(1, 4, 5, dtype=torch.float64)
    batch = pad_images([RGB[:1].half(), RGB.float(), grey])
    assert torch.equal(batch.images[2], grey.expand(3, 4, 5)) and torch.equal(batch.images[1], RGB.double())


@pytest.mark.parametrize("image", [RGB, PIXELS, RGB.numpy(), Image.fromarray(PIXELS)], ids=type)
def test_collate_takes_each_form_of_an_image_with_a_label(image):
    batch = collate([(image, np.uint8(2)), (PIXELS[::-1, :, 0], torch.tensor(1))])
    assert torch.equal(batch.images[0], RGB) and torch.equal(batch.images[1, 2], RGB[0].flip(0))
    assert (batch.labels.tolist(), batch.labels.dtype, batch.targets) == ([2, 1], torch.int64, None)


@pytest.mark.parametrize("count", [0, 1, 300])
def test_boxes_round_trip(count):
    boxes = np.random.default_rng(0).random((count, 4), np.float32)
    masks = np.ones((count, 4, 5), bool)
    sample = Sample("a", PIXELS, boxes=boxes, box_labels=np.arange(count), masks=masks, extras={"image_id": 7})
    first, second = collate([sample, (RGB, {"boxes": torch.from_numpy(boxes)})]).to("cpu").targets
    assert first["boxes"].shape == (count, 4) and first["boxes"].tolist() == second["boxes"].tolist() == boxes.tolist()
    assert (first["labels"].tolist(), first["image_id"], first["original_size"]) == (list(range(count)), 7, (4, 5))
    assert (first["masks"].shape, first["masks"].dtype) == ((count, 4, 5), torch.bool)


def test_collate_serves_a_data_loader_with_a_worker(shared_data):
    dataset = open_dataset(shared_data / "coco")
    loader = DataLoader(dataset, batch_sampler=[[0, 1, 2]], collate_fn=partial(collate, multiple=128), num_workers=1)
    (batch,) = loader
    assert batch.images.shape[2] % 128 == batch.images.shape[3] % 128 == 0
    for index, (height, width) in enumerate(batch.sizes):
        np.testing.assert_array_equal(batch.images[index, :, :height, :width].permute(1, 2, 0), dataset[index].image)
        np.testing.assert_array_equal(batch.targets[index]["boxes"], dataset[index].boxes)


# With odd sides, no centre falls on the edge between two pixels, where either is right.
@given(st.sampled_from([3, 5, 9, 15]), st.sampled_from([1, 8, 13]), st.sampled_from([torch.bool, torch.int64]))
def test_masks_are_resized_as_pillow_resizes_them(side, new_side, dtype):
    mask = np.random.default_rng(side).integers(0, 2, (side, 9), np.uint8)
    resized = resize_masks(torch.from_numpy(mask).to(dtype)[None], (new_side, 21))
    assert resized.dtype == dtype
    np.testing.assert_array_equal(resized[0], Image.fromarray(mask).resize((21, new_side), Image.Resampling.NEAREST))


@pytest.mark.parametrize("leading", [(0,), (0, 3), (2, 0)])
def test_there_may_be_no_masks(leading):
    assert resize_masks(torch.zeros(*leading, 4, 5, dtype=torch.bool), torch.tensor([8, 3])).shape == (*leading, 8, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pad_images([]), "no images"),
        (lambda: pad_images([RGB], 0), "multiple"),
        (lambda: pad_images([RGB, RGB / 255]), "image 1 is torch.float32 and image 0 is torch.uint8"),
        (lambda: pad_images([RGB[:1], RGB, RGB[:2]]), "image 2 has 2 channels"),
        (lambda: pad_images([RGB[0]]), r"shape \(4, 5\)"),
        (lambda: pad_images([torch.zeros(32, 48, 3)]), "channels seem last"),
        (lambda: pad_images([RGB, RGB.to("meta")]), "one device"),
        (lambda: collate([RGB]), "Give a Sample"),
        (lambda: collate([(RGB, "cat")]), "label of sample 0 is 'cat'"),
        (lambda: collate([(RGB, 1), (RGB, {})]), "sample 1 has none"),
        (lambda: collate([(Image.new("P", (2, 2)), 1)]), "mode P"),
        (lambda: target_of(Sample("a", PIXELS, extras={"boxes": 1})), "Rename it"),
        (lambda: resize_masks(RGB, 4), r"\(height, width\)"),
    ],
)
def test_what_cannot_be_batched_is_named(make, message):
    with pytest.raises(VisgraftError, match=message):
        make()
