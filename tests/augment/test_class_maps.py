"""Class maps follow the pixels, and are unlabelled wherever the pixels are not the image's own."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as F

import visgraft
from visgraft import Sample, VisgraftError
from visgraft import augment as A
from visgraft.augment.follow_maps import moved_map

NOISE = np.random.default_rng(0).integers(0, 250, (37, 53)).astype(np.int16)
EXACT = InterpolationMode.NEAREST_EXACT


def showing(class_map):
    """A sample whose pixels are its classes plus one, so that black is unlabelled."""
    return Sample("a", np.repeat(class_map[..., None] + 1, 3, axis=2).astype(np.uint8), class_map=class_map)


def nearest_ops(interpolation):
    return [
        A.Resize((29, 80), interpolation),
        A.Resize(18, interpolation),
        A.RandomResizedCrop((40, 31), interpolation=interpolation),
        A.RandomApply([A.RandomSizeCrop(9, 30), A.RandomResize([20, 44], interpolation)]),
    ]


sizeless_ops = [
    A.HorizontalFlip(),
    A.VerticalFlip(),
    A.CenterCrop((30, 60)),
    A.RandomCrop(32, 9),
    A.RandomAffine(0, (0.3, 0.3), (0.5, 2)),
    A.RandomAffine(180, (0.2, 0.2), (0.7, 1.4), 20),
    A.RandomRotation((90, 90)),
    A.RandomErasing(0.8),
    A.CutOut(9, 2),
    lambda pixels: pixels,
]


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(sizeless_ops + nearest_ops("nearest") + nearest_ops("nearest-exact")), max_size=5),
    st.integers(0, 999),
)
def test_where_pixels_are_copied_each_keeps_its_class(ops, seed):
    samples = [showing(NOISE.copy()), showing(NOISE[:20, ::-1])]
    batch = A.Pipeline(ops).batch(samples, seed, pad_multiple=8)
    assert batch.class_maps.dtype == torch.int64 and torch.equal(batch.class_maps, batch.images[:, 0].long() - 1)
    assert np.array_equal(samples[0].class_map, NOISE)


smooth_ops = [
    A.Resize((50, 80)),
    A.Resize(45, "bicubic"),
    A.RandomResizedCrop((40, 61), (0.3, 1)),
]
smooth_warp = A.RandomAffine(30, (0.2, 0.2), (0.8, 1.3), 10, "bilinear")


@settings(max_examples=100)
@given(st.lists(st.sampled_from(sizeless_ops[:4] + smooth_ops), max_size=4), st.integers(0, 999))
def test_where_pixels_are_blended_a_patch_stays_under_its_class(ops, seed):
    # Each warp rounds the map's places once more, so only one can be held to the pixel.
    ops = ops if seed % 2 else [*ops, smooth_warp]
    class_map = np.zeros((60, 80), np.int16)
    class_map[12:40, 25:70] = 1
    image = (np.eye(3, dtype=np.uint8) * 255)[class_map]
    batch = A.Pipeline(ops).batch([Sample("a", image, class_map=class_map)], seed)
    pixels, moved = batch.images[0], batch.class_maps[0]
    for label in range(2):
        assert (moved[pixels[label] > 250] == label).all()
    assert (moved[pixels.sum(0) < 5] == -1).all()


@pytest.mark.parametrize(
    ("ops", "theirs"),
    [
        ([A.Resize((21, 97))], lambda mask: F.resize(mask.as_subclass(torch.Tensor), [21, 97], EXACT)),
        ([A.HorizontalFlip(1), A.CenterCrop((20, 64))], lambda mask: F.center_crop(F.horizontal_flip(mask), [20, 64])),
        (
            [A.RandomAffine((25, 25), None, (0.8, 0.8), (12, 12, -7, -7), "bilinear", fill=114)],
            lambda mask: F.affine(mask, 25.0, [0, 0], 0.8, [12.0, -7.0]),
        ),
    ],
)
def test_maps_move_as_torchvisions_masks(ops, theirs):
    ours = A.Pipeline([*ops, A.ColorJitter(0.4), A.Normalize(0.5, 0.5)]).batch([showing(NOISE)]).class_maps
    assert (ours != theirs(tv_tensors.Mask(NOISE[None] + 1)) - 1).sum() <= 1


def test_a_map_finer_than_its_image_is_resampled_once():
    small = np.zeros((10, 14, 3), np.uint8)
    passes = (
        A.Pipeline([A.ColorJitter(0.4), A.Resize((7, 9)), A.Resize((21, 31))])._engine.draw([small], 0, 0, [0]).passes
    )
    expected = F.resize(torch.from_numpy(NOISE)[None], [21, 31], EXACT)[0]
    assert (moved_map(NOISE, (10, 14), passes) == expected.numpy()).all()


@pytest.mark.parametrize("batch_of", [A.Pipeline([]).batch, visgraft.collate])
def test_maps_are_padded_and_checked(batch_of):
    image = np.zeros((2, 3, 3), np.uint8)
    first = Sample("a", image, class_map=torch.full((2, 3), 255, dtype=torch.uint8))
    second = Sample("b", image[:1, :2], class_map=np.array([[True, False]]))
    assert batch_of([first, second]).class_maps.tolist() == [[[255] * 3] * 2, [[1, 0, -1], [-1] * 3]]
    with pytest.raises(VisgraftError, match="sample a has a class map and sample c has none"):
        batch_of([first, Sample("c", image)])
    for wrong in (np.zeros((3, 2), np.int16), np.zeros((2, 3))):
        with pytest.raises(VisgraftError, match=r"the class map of c holds .* its image is \(2, 3\)"):
            batch_of([Sample("c", image, class_map=wrong)])
