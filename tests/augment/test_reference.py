"""The paths of the torch backend that only images on an accelerator take."""

import numpy as np
import pytest
import torch

from visgraft import augment as A
from visgraft.augment.backends import reference

IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (9, 6, 7, 3), dtype=np.uint8))
COLOURS = [A.ColorJitter(0.4, 0.4, 0.4, 0.1), A.RandAugment(3), A.GaussianBlur(3), A.Normalize(0.5, 0.25)]
RECIPES = [COLOURS, [A.RandomCrop(5, 2), A.HorizontalFlip(), *COLOURS, A.RandomErasing(value="random")]]


@pytest.mark.parametrize("ops", RECIPES)
def test_a_batch_tensor_gives_what_its_images_give(ops):
    pipeline, images = A.Pipeline(ops, "torch"), IMAGES.clone()
    expected, params = pipeline(list(IMAGES)), pipeline._engine.draw(images, 0, 0, range(len(images)))
    out = torch.empty_like(expected)
    reference.render(images, params.passes, params.scaling, out)
    torch.testing.assert_close(out, expected)
    assert torch.equal(images, IMAGES)


@pytest.mark.parametrize("ops", RECIPES)
def test_no_value_is_read_back_from_the_device(ops):
    """A meta tensor has no values, so reading one raises."""
    assert A.Pipeline(ops)(IMAGES.to("meta")).is_meta
