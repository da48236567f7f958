import copy
import pickle

import numpy as np
import pytest
import torch
from scipy.stats import beta

from visgraft import VisgraftError
from visgraft import augment as A
from visgraft.augment import mixing

PHOTO = np.random.default_rng(0).integers(0, 256, (40, 50, 3), dtype=np.uint8)
RANDOM = [A.RandomResizedCrop(16), A.HorizontalFlip(), A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.Sharpness()]


@pytest.mark.parametrize("op", [A.RandomResizedCrop(16), A.ColorJitter(0.4), A.Sharpness()], ids=repr)
def test_sixteen_copies_get_sixteen_draws(op):
    assert len(A.Pipeline([op])([PHOTO] * 16).unique(dim=0)) == 16


def test_a_sample_depends_on_seed_epoch_and_index_alone():
    pipeline = A.Pipeline(RANDOM)
    batch = pipeline([PHOTO] * 8, seed=3, epoch=2)
    assert torch.equal(pipeline([PHOTO] * 2, seed=3, epoch=2, indices=[7, 5]), batch[[7, 5]])
    assert not torch.equal(pipeline([PHOTO] * 8, seed=2, epoch=3), batch)


def test_adding_an_op_leaves_the_other_draws_alone():
    plain = A.Pipeline(RANDOM)([PHOTO] * 4)
    assert torch.equal(A.Pipeline([A.VerticalFlip(0.0), *RANDOM])([PHOTO] * 4), plain)


def test_flips_are_independent_and_as_frequent_as_asked():
    corner = np.zeros((4000, 2, 2, 3), np.uint8)
    corner[:, 0, 0] = 1
    shares = A.Pipeline([A.HorizontalFlip(0.5), A.VerticalFlip(0.2)])(corner)[:, 0].mean(0)
    torch.testing.assert_close(shares, torch.tensor([[0.4, 0.4], [0.1, 0.1]]), atol=0.025, rtol=0)
    assert A.Pipeline([A.HorizontalFlip(), A.HorizontalFlip()])(corner)[:, 0, 0, 0].mean() == pytest.approx(
        0.5, abs=0.03
    )


def test_colour_steps_come_in_every_order_and_span_their_range():
    drawn = A.Pipeline([A.ColorJitter(0.4, 0.4, 0.4, 0.1)])._engine.draw([PHOTO] * 1000, 0, 0, range(1000)).passes[0]
    assert len(np.unique(drawn.steps, axis=0)) == 24
    for step, bounds in enumerate([(0.6, 1.4)] * 3 + [(-0.1, 0.1)], 1):
        amounts = drawn.arguments[drawn.steps == step, 0]
        assert (amounts.min(), amounts.max()) == pytest.approx(bounds, abs=0.01)


@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_random_apply_and_choice_give_each_sample_one_whole_branch(backend):
    branches = [[A.CenterCrop(9), A.Resize((40, 50)), A.Solarize(50)], [A.VerticalFlip(1.0), np.invert], []]
    results = torch.cat([A.Pipeline(ops, backend)([PHOTO]) for ops in branches])
    nested = A.RandomApply(A.RandomChoice(branches[:2]), p=0.8)
    distances = (A.Pipeline([nested], backend)([PHOTO] * 300)[:, None] - results).abs().flatten(2).amax(2)
    assert distances.amin(1).max() <= 0.5  # The function's turn rounds every image to uint8.
    assert (distances.argmin(1).bincount() / 300).tolist() == pytest.approx([0.4, 0.4, 0.2], abs=0.07)


def test_a_plain_function_sees_its_own_copy_and_a_keyed_generator():
    def speckle(image, rng):
        image[0, 0] = rng.integers(0, 256, 3)
        return image

    before, pipeline = PHOTO.copy(), A.Pipeline([A.HorizontalFlip(1.0), speckle, A.VerticalFlip(1.0)], layout="nhwc")
    out = pipeline([PHOTO] * 6, seed=1)
    assert len(out[:, -1, 0].unique(dim=0)) == 6 and torch.equal(out[4:], pipeline([PHOTO] * 2, 1, indices=[4, 5]))
    assert np.array_equal(out[0, :-1], PHOTO[:0:-1, ::-1]) and np.array_equal(PHOTO, before)


@pytest.mark.parametrize("name", ["MixUp", "CutMix", "choice"])
def test_soft_labels_are_each_classs_share_of_the_pixels(name):
    ops = {"MixUp": A.MixUp(num_classes=3), "CutMix": A.CutMix(num_classes=3)}
    ops["choice"] = A.RandomChoice(list(ops.values()))
    labels = np.arange(40) % 3
    images = np.broadcast_to(np.eye(3, dtype=np.uint8)[labels][:, None, None] * 255, (40, 11, 14, 3))
    out, soft = A.Pipeline([ops[name], A.Rescale()])(images, labels=labels)
    torch.testing.assert_close(out.mean((2, 3)), soft)
    assert ((soft > 0).sum(1) == 2).float().mean() > 0.8 and len(soft.amax(1).unique()) > 15


def test_mixing_for_an_accelerator_gives_the_same_batch():
    mixes = A.Pipeline([A.MixUp(p=0.7), A.CutMix(p=0.7)])._engine.draw([PHOTO] * 9, 0, 0, range(9)).mixes
    images = torch.rand(9, 3, 40, 50)
    expected = images.clone()
    mixing._mix_one_by_one(expected, mixes)
    mixing._mix_all_at_once(images, mixes)
    torch.testing.assert_close(images, expected)


@pytest.mark.parametrize("alpha", [0.05, 0.2, 1.0, 8.0, 500.0])
def test_mixing_shares_follow_the_beta_distribution(alpha):
    shares = A.Pipeline([A.MixUp(alpha)])._engine.draw([PHOTO] * 20_000, 0, 0, range(20_000)).mixes[0].shares
    quantiles = np.linspace(0.05, 0.75, 8)
    assert beta.cdf(np.quantile(shares, quantiles), alpha, alpha) == pytest.approx(quantiles, abs=0.015)


def test_arrays_tensors_and_lists_give_the_same():
    pipeline, batch = A.Pipeline(RANDOM), np.stack([PHOTO, PHOTO[::-1]])
    expected = pipeline(batch)
    assert expected.shape == (2, 3, 16, 16) and expected.dtype == torch.float32
    for images in (torch.from_numpy(batch), list(batch), list(torch.from_numpy(batch))):
        assert torch.equal(pipeline(images), expected)


def test_a_view_of_a_result_is_never_overwritten():
    pipeline = A.Pipeline(RANDOM)
    kept = pipeline([PHOTO] * 4, seed=0)[2, 1].numpy()[3:]
    before = kept.copy()
    for seed in range(1, 9):
        pipeline([PHOTO] * 4, seed)
    assert np.array_equal(kept, before)


def test_memory_that_nobody_holds_is_used_again():
    pipeline = A.Pipeline(RANDOM)
    pipeline([PHOTO] * 4)
    assert len(pipeline._engine.buffers._spare) == 1
    held = pipeline([PHOTO] * 4)
    assert held.shape[0] == 4 and not pipeline._engine.buffers._spare


def test_a_pipeline_survives_pickling_and_copying():
    pipeline = A.Pipeline(RANDOM)
    expected = pipeline([PHOTO])
    for twin in (pickle.loads(pickle.dumps(pipeline)), copy.deepcopy(pipeline)):
        assert torch.equal(twin([PHOTO]), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: A.HorizontalFlip(1.5), "p must be a finite number in 0..1"),
        (lambda: A.Resize(0), "whole number of 1 or more"),
        (lambda: A.Resize(22.5), "whole number"),
        (lambda: A.CenterCrop((1, 2, 3)), r"\(height, width\)"),
        (lambda: A.CenterCrop(10**6), "up to 16384"),
        (lambda: A.Resize(8, "bicubc"), "Did you mean bicubic"),
        (lambda: A.RandomResizedCrop(8, scale=(1.0, 0.5)), "Swap"),
        (lambda: A.ColorJitter(hue=0.6), "hue"),
        (lambda: A.ColorJitter(brightness=float("nan")), "brightness"),
        (lambda: A.Sharpness((-1, 1)), "factor"),
        (lambda: A.Normalize((0.5, 0.5), 1), "one for each of 3 or 4 channels"),
        (lambda: A.Normalize(0.5, 0), "above 0"),
        (lambda: A.Pipeline([A.Normalize(123.7, 58.4)]), "0..1 scale"),
        (lambda: A.Pipeline([A.Normalize(0.5, 0.5), A.Sharpness()]), "cannot follow Normalize"),
        (lambda: A.Pipeline([A.Rescale()], dtype=torch.uint8), "uint8 output"),
        (lambda: A.Pipeline([A.HorizontalFlip]), "not an op"),
        (lambda: A.Pipeline([], backend="nmba"), "Did you mean numba"),
        (lambda: A.Pipeline([])(PHOTO), "single image"),
        (lambda: A.Pipeline([])([]), "no images"),
        (lambda: A.Pipeline([])([PHOTO / 255]), "float64"),
        (lambda: A.Pipeline([])([PHOTO, torch.rand(40, 50, 3)]), "image 1 holds torch.float32"),
        (lambda: A.Pipeline([])([PHOTO.transpose(2, 0, 1)]), "channels last"),
        (lambda: A.Pipeline([])([PHOTO, PHOTO[..., 0]]), "image 1 .* Convert it to RGB"),
        (lambda: A.Pipeline([])([PHOTO, PHOTO[..., :1]]), "image 1 has 1 channels"),
        (lambda: A.Pipeline([])(np.zeros((2, 3, 8, 8), np.uint8)), "not NCHW"),
        (lambda: A.Pipeline([A.Normalize((0.5,) * 3, 1)])([PHOTO[..., :1]]), "mean has 3 values"),
        (lambda: A.Pipeline([A.RandomApply([A.Rescale()])]), "cannot be random"),
        (lambda: A.Pipeline([A.MixUp(), A.HorizontalFlip()]), "cannot follow MixUp"),
        (lambda: A.Pipeline([A.MixUp()])([PHOTO]), "labels=labels"),
        (lambda: A.Pipeline([A.MixUp()])([PHOTO], labels=[0]), "num_classes"),
        (lambda: A.Pipeline([A.MixUp(num_classes=2)])([PHOTO], labels=[2]), "from 0 to 1"),
        (lambda: A.Pipeline([A.RandomErasing(value="random")]), "after Normalize"),
        (lambda: A.Pipeline([lambda image: image / 2])([PHOTO]), "float64"),
        (lambda: A.Pipeline([torch.nn.Identity()]), "not an op"),
        (lambda: A.GaussianBlur(4), "odd"),
        (lambda: A.Solarize(0.5), "0..255 scale"),
        (lambda: A.RandAugment(magnitude=31), "up to 30"),
        (lambda: A.Pipeline([])([PHOTO[:0]]), "shape"),
        (lambda: A.Pipeline([A.Resize(8)])([PHOTO, PHOTO[:20]]), r"\(8, 10\) and image 1 as \(8, 20\)"),
        (lambda: A.Pipeline([])([PHOTO], indices=[1, 2]), "one for each image"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(VisgraftError, match=message):
        make()


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        (A.HorizontalFlip(), set()),
        (A.RandomSizeCrop(4, 8), set()),
        (A.RandomResizedCrop(8), {"resizes"}),
        (A.RandomApply([A.RandomChoice([[], [A.Resize(8), A.CutOut(2)]])]), {"resizes", "erases"}),
        (A.RandomChoice([A.CenterCrop(8), [A.Rescale(), A.RandomCrop(8)]]), {"crops", "scales"}),
        (A.RandomApply([A.RandomCrop(8)], p=1), {"crops"}),
        (A.RandomApply([A.RandomCrop(8)], p=0.5), set()),
        (A.RandomChoice([A.CenterCrop(8), []]), set()),
    ],
)
def test_nested_ops_pass_their_properties_up(op, expected):
    assert {name for name in ("resizes", "crops", "scales", "erases") if getattr(op, name)} == expected
