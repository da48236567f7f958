"""Padded batches, and what follows the pixels: boxes, masks and captions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from visgraft import Sample
from visgraft import augment as A

BOXES = np.array([[5, 8, 30, 28], [40, 30, 78, 57]], np.float32)


def painted(boxes=BOXES):
    """Each box is a patch in a channel of its own."""
    image = np.zeros((60, 80, 3), np.uint8)
    for channel, (left, top, right, bottom) in enumerate(boxes.astype(int)):
        image[top:bottom, left:right, channel] = 255
    masks = image.transpose(2, 0, 1)[: len(boxes)] > 0
    return Sample("patches", image, boxes=boxes, box_labels=np.arange(len(boxes)), masks=masks)


upright_ops = st.sampled_from(
    [
        A.HorizontalFlip(),
        A.VerticalFlip(),
        A.CenterCrop((50, 90)),
        A.RandomCrop(64, 12),
        A.RandomSizeCrop(30, 70),
        A.RandomResize([60, 90], max_size=110),
        A.RandomResizedCrop((70, 85), (0.3, 1)),
        A.RandomAffine(0, (0.3, 0.3)),
        A.RandomChoice([A.Resize(75), [A.RandomSizeCrop(40, 50), A.Resize(66)]]),
    ]
)


@settings(max_examples=150)
@given(st.lists(upright_ops, max_size=4), st.integers(0, 999))
def test_a_box_and_its_mask_cover_its_patch(ops, seed):
    batch = A.Pipeline(ops).batch([painted()] * 2, seed)
    for image, size, target in zip(batch.images, batch.sizes.tolist(), batch.targets, strict=True):
        for label in range(2):
            patch = image[label, : size[0], : size[1]] > 127
            if label not in target["labels"]:
                assert min(patch.any(0).sum(), patch.any(1).sum()) <= 1
                continue
            position = target["labels"].tolist().index(label)
            box, mask = target["boxes"][position], target["masks"][position]
            assert mask.shape == patch.shape and (mask ^ patch).sum() <= 4 * (box[2:] - box[:2]).sum()
            if (box[2:] - box[:2]).min() > 3:
                rows, columns = patch.nonzero().T
                found = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (found - box).abs().max() <= 1.5


def test_turned_boxes_and_masks_are_torchvisions():
    sample, amounts = painted(), (25.0, [0, 0], 0.8, [12.0, -7.0])
    (target,) = A.Pipeline([A.RandomAffine((25, 25), None, (0.8, 0.8), (12, 12, -7, -7))]).batch([sample]).targets
    boxes = tv_tensors.BoundingBoxes(BOXES, format="XYXY", canvas_size=(60, 80), clamping_mode="hard")
    torch.testing.assert_close(target["boxes"], F.affine(boxes, *amounts).as_subclass(torch.Tensor), atol=1e-3, rtol=0)
    assert (target["masks"] ^ F.affine(torch.from_numpy(sample.masks).byte(), *amounts).bool()).sum() <= 2


@pytest.mark.parametrize("boxes", [BOXES[:0], BOXES[:1]], ids=["none to begin with", "cropped away"])
def test_no_boxes_is_an_empty_target(boxes):
    pipeline = A.Pipeline([A.CenterCrop((2, 70)), A.RandomRotation((45, 45))])
    (target,) = pipeline.batch([painted(boxes)]).targets
    assert [tuple(target[name].shape) for name in ("boxes", "labels", "masks")] == [(0, 4), (0,), (0, 2, 70)]


def test_a_mirrored_caption_swaps_sides_and_keeps_its_spans():
    sample = Sample("a", painted().image, boxes=BOXES, text="left cup, red mug", spans=[[(0, 8)], [(10, 17)]])
    once, twice = (A.Pipeline([A.HorizontalFlip(1.0)] * count).batch([sample]).targets[0] for count in (1, 2))
    assert [once["text"][begin:end] for ((begin, end),) in once["spans"]] == ["right cup", "red mug"]
    assert twice["text"] == sample.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_padding_is_zero_and_masked(backend, layout, dtype):
    images = [np.full((*size, 3), 255, np.uint8) for size in ((5, 19), (11, 3))]
    pipeline = A.Pipeline([A.Normalize(0.5, 0.5)], backend, layout=layout, dtype=dtype)
    pipeline.batch([np.full((16, 24, 3), 255, np.uint8)] * 2)
    batch = pipeline.batch(images, pad_multiple=8)
    assert batch.images.shape == (2, 3, 16, 24) and batch.sizes.tolist() == [[5, 19], [11, 3]]
    torch.testing.assert_close(batch.images.float(), (~batch.padding_mask)[:, None].expand(-1, 3, -1, -1).float())
    assert (~batch.padding_mask).sum((1, 2)).tolist() == [95, 33]


def test_capped_sizes_are_those_of_transformers():
    from transformers.image_transforms import get_size_with_aspect_ratio

    shapes = np.random.default_rng(0).integers(100, 700, (500, 2))
    images = [np.broadcast_to(np.uint8(0), (*shape, 3)) for shape in shapes]
    ours = A.Pipeline([A.Resize(480, max_size=800)])._engine.draw(images, 0, 0, range(500)).sizes
    theirs = np.array([get_size_with_aspect_ratio(tuple(shape), 480, 800) for shape in shapes.tolist()])
    # Their longer side is sometimes one short of the cap, from a float that is truncated.
    assert np.abs(ours - theirs).max() <= 1 and (ours == theirs).all(axis=1).mean() > 0.95
