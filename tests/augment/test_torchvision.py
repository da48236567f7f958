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
BILINEAR, BICUBIC = v2.InterpolationMode.BILINEAR, v2.InterpolationMode.BICUBIC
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
    "grey": (A.Grayscale(), lambda x: F.rgb_to_grayscale(x, 3)),
    "blur": (A.GaussianBlur(5, 1.3), lambda x: F.gaussian_blur(x, 5, 1.3)),
    "plain shrink": (A.Resize((19, 23), antialias=False), lambda x: F.resize(x, (19, 23), antialias=False)),
    "plain cubic": (
        A.Resize((29, 97), "bicubic", antialias=False),
        lambda x: F.resize(x, (29, 97), BICUBIC, None, False),
    ),
    "turn": (A.RandomRotation((25, 25), "bilinear"), lambda x: F.rotate(x, 25, BILINEAR)),
    "affine": (
        A.RandomAffine((-40, -40), None, (1.3, 1.3), (10, 10, -20, -20), "bilinear"),
        lambda x: F.affine(x, -40, [0, 0], 1.3, [10, -20], BILINEAR),
    ),
    "sharper": (A.Sharpness((1.9, 1.9)), lambda x: F.adjust_sharpness(x, 1.9)),
}
# These jump between levels or pixels, so they are compared on whole levels only.
STEPPED_CASES = {
    "solarize": (A.Solarize(100), lambda x: F.solarize(x, 100)),
    "posterize": (A.Posterize(3), lambda x: F.posterize(x, 3)),
    "autocontrast": ([lambda x: x // 3 + 9, A.AutoContrast()], lambda x: F.autocontrast(x // 3 + 9)),
    "equalize": (A.Equalize(), F.equalize),
    "nearest": (A.Resize((31, 97), "nearest"), lambda x: F.resize(x, (31, 97), v2.InterpolationMode.NEAREST)),
    "exact": (A.Resize((31, 97), "nearest-exact"), lambda x: F.resize(x, (31, 97), v2.InterpolationMode.NEAREST_EXACT)),
    "turn nearest": (A.RandomRotation((-70, -70), fill=(1, 2, 250)), lambda x: F.rotate(x, -70, fill=[1, 2, 250])),
}


@both_backends
@pytest.mark.parametrize("shape", [(61, 83), (90, 47)])
@pytest.mark.parametrize("case", CASES | STEPPED_CASES)
def test_each_op_is_within_a_grey_level_of_uint8_torchvision(case, shape, backend):
    op, reference = (CASES | STEPPED_CASES)[case]
    image = picture(*shape)
    expected = reference(torch.from_numpy(image).permute(2, 0, 1)).float()
    out = A.Pipeline(op, backend)([image])[0]
    assert out.shape == expected.shape
    assert (out - expected).abs().mean() < 1


@both_backends
def test_any_order_of_ops_gives_what_running_them_one_by_one_does(backend):
    rng = np.random.default_rng(0)
    orders = [
        *itertools.combinations(CASES, 2),
        *itertools.combinations(reversed(CASES), 2),
        *(rng.choice(list(CASES), 6) for _ in range(60)),
    ]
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
    windows = A.Pipeline([op])._engine.draw([image] * count, 0, 0, range(count)).passes[0].windows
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


@pytest.mark.parametrize(
    ("ours", "theirs", "magnitudes"),
    [(A.RandAugment(1, 9), v2.RandAugment(1, 9), [9]), (A.TrivialAugment(4), v2.TrivialAugmentWide(4), range(4))],
    ids=["RandAugment", "TrivialAugment"],
)
def test_policies_draw_among_exactly_torchvisions_results(ours, theirs, magnitudes):
    image = picture(45, 67) // 4 * 3
    tensor, results = torch.from_numpy(image).permute(2, 0, 1), []
    for name, (amounts_for, signed) in theirs._AUGMENTATION_SPACE.items():
        amounts = amounts_for(theirs.num_magnitude_bins, 45, 67)
        for amount in [0.0] if amounts is None else amounts[list(magnitudes)].tolist():
            for sign in (1, -1) if signed else (1,):
                transform = theirs._apply_image_or_video_transform
                results.append(transform(tensor, name, sign * amount, theirs.interpolation, theirs._fill).float())
    errors = (
        torch.cdist(A.Pipeline([ours])([image] * 900).flatten(1), torch.stack(results).flatten(1), p=1) / image.size
    )
    assert errors.amin(dim=1).max() < 1.5 and errors.amin(dim=0).max() < 1.5


@both_backends
def test_random_crop_reaches_every_place_in_the_padded_image(backend):
    image = np.arange(1, 13, dtype=np.uint8).reshape(3, 4, 1)
    padded = F.pad(torch.from_numpy(image).permute(2, 0, 1), [1, 0, 2, 1]).float()
    expected = torch.stack([padded[:, top : top + 3, left : left + 5] for top in range(2) for left in range(3)])
    out = A.Pipeline([A.RandomCrop((3, 5), (1, 0, 2, 1))], backend)([image] * 100)
    assert torch.equal(out.unique(dim=0), expected.unique(dim=0))


def test_erased_boxes_are_spread_as_torchvision_spreads_them():
    torch.manual_seed(0)
    white, theirs = torch.ones(1, 40, 60), v2.RandomErasing(0.7, ratio=(0.2, 1.0))
    expected = torch.stack([theirs(white) for _ in range(1500)]) == 0
    ours = A.Pipeline([A.RandomErasing(0.7, ratio=(0.2, 1.0))])(np.ones((1500, 40, 60, 1), np.uint8)) == 0
    for axis in (2, 3):
        torch.testing.assert_close(
            ours.any(axis).float().mean(0), expected.any(axis).float().mean(0), atol=0.06, rtol=0
        )


@both_backends
def test_erasing_after_normalize_writes_zeros_or_normal_noise(backend):
    images = np.full((20, 50, 50, 3), 255, np.uint8)
    zeros, noise = (
        A.Pipeline([A.Normalize(MEAN, STD), A.RandomErasing(1.0, value=value)], backend)(images)
        for value in (0, "random")
    )
    erased = zeros.abs() < 1e-5
    assert 0.1 < erased.float().mean() < 0.25 and torch.equal(zeros[~erased], noise[~erased])
    assert (noise[erased].mean(), noise[erased].std()) == pytest.approx((0, 1), abs=0.03)
    assert (noise[..., 1:] * noise[..., :-1])[erased[..., 1:] & erased[..., :-1]].mean().abs() < 0.03
