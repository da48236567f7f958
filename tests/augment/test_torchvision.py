"""Each op against torchvision, on pictures with both smooth parts and edges."""

import itertools

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from visgraft import augment as A
from visgraft.augment.params import LENGTH, START

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BICUBIC = v2.InterpolationMode.BICUBIC
both_backends = pytest.mark.parametrize("backend", ["torch", "numba"])


def picture(height, width):
    rng = np.random.default_rng(height * width)
    smooth = np.array(Image.fromarray(rng.integers(0, 256, (6, 7, 3), dtype=np.uint8)).resize((width, height)))
    smooth[: height // 3, : width // 2] = rng.integers(0, 256, (height // 3, width // 2, 3))
    smooth[-3:], smooth[:, -2:] = 255, 0
    return smooth


def jitter(**amounts):
    return A.ColorJitter(**{name: (amount, amount) for name, amount in amounts.items()})


CASES = {
    "shrink": (A.Resize(24), lambda x: F.resize(x, 24)),
    "enlarge": (A.Resize((130, 101)), lambda x: F.resize(x, (130, 101))),
    "shrink bicubic": (A.Resize((17, 30), "bicubic"), lambda x: F.resize(x, (17, 30), BICUBIC)),
    "enlarge bicubic": (A.Resize(111, BICUBIC), lambda x: F.resize(x, 111, BICUBIC)),
    "crop": (A.CenterCrop((20, 31)), lambda x: F.center_crop(x, (20, 31))),
    "crop and pad": (A.CenterCrop((100, 32)), lambda x: F.center_crop(x, (100, 32))),
    "pad": (A.CenterCrop(121), lambda x: F.center_crop(x, 121)),
    "mirror": (A.HorizontalFlip(1.0), F.horizontal_flip),
    "upside down": (A.VerticalFlip(1.0), F.vertical_flip),
    "brighter": (jitter(brightness=1.4), lambda x: F.adjust_brightness(x, 1.4)),
    "flatter": (jitter(contrast=0.6), lambda x: F.adjust_contrast(x, 0.6)),
    "harsher": (jitter(contrast=1.4), lambda x: F.adjust_contrast(x, 1.4)),
    "paler": (jitter(saturation=0.3), lambda x: F.adjust_saturation(x, 0.3)),
    "richer": (jitter(saturation=1.6), lambda x: F.adjust_saturation(x, 1.6)),
    "hue forward": (jitter(hue=0.1), lambda x: F.adjust_hue(x, 0.1)),
    "hue back": (jitter(hue=-0.45), lambda x: F.adjust_hue(x, -0.45)),
    "softer": (A.Sharpness((0.1, 0.1)), lambda x: F.adjust_sharpness(x, 0.1)),
    "sharper": (A.Sharpness((1.9, 1.9)), lambda x: F.adjust_sharpness(x, 1.9)),
}


@both_backends
@pytest.mark.parametrize("shape", [(61, 83), (90, 47)])
@pytest.mark.parametrize("case", CASES)
def test_each_op_is_within_a_grey_level_of_uint8_torchvision(case, shape, backend):
    op, reference = CASES[case]
    image = picture(*shape)
    expected = reference(torch.from_numpy(image).permute(2, 0, 1)).float()
    out = A.Pipeline([op], backend)([image])[0]
    assert out.shape == expected.shape
    assert (out - expected).abs().mean() < 1


@both_backends
def test_any_order_of_ops_gives_what_running_them_one_by_one_does(backend):
    rng = np.random.default_rng(0)
    orders = [*itertools.product(CASES, repeat=2), *(rng.choice(list(CASES), 6) for _ in range(60))]
    image = picture(41, 58)
    for order in orders:
        expected = torch.from_numpy(image).permute(2, 0, 1) / 255
        for case in order:
            expected = CASES[case][1](expected).clamp(0, 1)
        out = A.Pipeline([*(CASES[case][0] for case in order), A.Rescale()], backend)([image])[0]
        torch.testing.assert_close(out, expected, atol=2e-4, rtol=0, msg=lambda text, order=order: f"{order}: {text}")


@both_backends
@pytest.mark.parametrize("rescale", [[], [A.Rescale(1 / 255)]])
def test_normalize_works_on_the_unit_scale(backend, rescale):
    image = picture(20, 30)
    expected = F.normalize(torch.from_numpy(image).permute(2, 0, 1) / 255, MEAN, STD)
    torch.testing.assert_close(A.Pipeline([*rescale, A.Normalize(MEAN, STD)], backend)([image])[0], expected)


@both_backends
def test_rescale_shifts_and_sets_the_scale_of_a_later_normalize(backend):
    image = np.full((2, 2, 3), 100, np.uint8)
    assert A.Pipeline([A.Rescale(2, -50)], backend)([image]).unique().tolist() == [150]
    assert A.Pipeline([A.Rescale(1), A.Normalize(80, 4)], backend)([image]).unique().tolist() == [5]


@both_backends
def test_one_pixel_wide_images_resample_as_in_pillow(backend):
    image = np.random.default_rng(0).integers(0, 256, (9, 1, 3), dtype=np.uint8)
    expected = np.array(Image.fromarray(image).resize((1, 4), Image.Resampling.BILINEAR))
    assert np.abs(A.Pipeline([A.Resize((4, 1))], backend, layout="nhwc")([image])[0].numpy() - expected).max() <= 0.51


def drawn_crops(op, image, count):
    windows = A.Pipeline([op])._draw([image] * count, 0, 0, range(count)).passes[0].windows
    return np.concatenate([windows[:, :, START], windows[:, :, LENGTH]], axis=1)


@both_backends
def test_random_resized_crop_resamples_the_drawn_box(backend):
    image, op = picture(75, 100), A.RandomResizedCrop((32, 40))
    out = A.Pipeline([op], backend)([image] * 8)
    for crop, box in zip(out, drawn_crops(op, image, 8).tolist(), strict=True):
        expected = F.resized_crop(torch.from_numpy(image).permute(2, 0, 1).float(), *box, (32, 40))
        torch.testing.assert_close(crop, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("shape", [(375, 500), (400, 90), (5, 400)])
def test_random_crops_are_spread_as_torchvision_spreads_them(shape):
    torch.manual_seed(0)
    blank, theirs = torch.zeros(3, *shape), v2.RandomResizedCrop(8)
    expected = np.array([list(theirs.make_params([blank]).values()) for _ in range(2000)])
    ours = drawn_crops(A.RandomResizedCrop(8), np.zeros((*shape, 3), np.uint8), 2000)
    quantiles = [0.1, 0.3, 0.5, 0.7, 0.9]
    assert (
        np.abs(np.quantile(ours, quantiles, 0) - np.quantile(expected, quantiles, 0)) <= 0.04 * np.tile(shape, 2)
    ).all()
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= shape).all()
