import copy
import pickle

import numpy as np
import pytest
import torch

from visgraft import VisgraftError
from visgraft import augment as A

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
    drawn = A.Pipeline([A.ColorJitter(0.4, 0.4, 0.4, 0.1)])._draw([PHOTO] * 1000, 0, 0, range(1000)).passes[0]
    assert len(np.unique(drawn.steps, axis=0)) == 24
    for step, bounds in enumerate([(0.6, 1.4)] * 3 + [(-0.1, 0.1)]):
        amounts = drawn.amounts[drawn.steps == step]
        assert (amounts.min(), amounts.max()) == pytest.approx(bounds, abs=0.01)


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
    assert len(pipeline._buffers._spare) == 1
    held = pipeline([PHOTO] * 4)
    assert held.shape[0] == 4 and not pipeline._buffers._spare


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
        (lambda: A.Normalize((0.5, 0.5), 1), "one number or three"),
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
        (lambda: A.Pipeline([])([PHOTO[:0]]), "shape"),
        (lambda: A.Pipeline([A.Resize(8)])([PHOTO, PHOTO[:20]]), r"\(8, 10\) and image 1 as \(8, 20\)"),
        (lambda: A.Pipeline([])([PHOTO], indices=[1, 2]), "one for each image"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(VisgraftError, match=message):
        make()
