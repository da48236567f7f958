import numpy as np
import pytest

from visgraft import augment as A
from visgraft.core.errors import ConfigError, PipelineError
from visgraft.models import Preprocessing
from visgraft.tasks.pipelines import normalised

WHITE = np.full((4, 16, 16, 3), 255, np.uint8)
ERASE = A.RandomErasing(1.0, scale=(0.2, 0.3))


@pytest.mark.parametrize(
    "op",
    [
        ERASE,
        A.RandomApply([ERASE], p=1),
        A.RandomChoice([ERASE, [A.HorizontalFlip(), A.RandomApply([A.CutOut(16, 8)], p=1)]]),
    ],
)
def test_an_erased_box_has_the_mean_colour_however_deep_its_op_lies(op):
    out = normalised([op], Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3), "nchw")(WHITE)
    assert out.round(decimals=4).unique().tolist() == [0.0, 1.0]


def test_a_colour_op_nested_with_erasing_is_refused():
    with pytest.raises(PipelineError, match="ColorJitter cannot follow Normalize"):
        normalised([A.RandomApply([A.ColorJitter(0.4), ERASE])], Preprocessing(), "nchw")


def test_a_nested_normalisation_is_refused():
    with pytest.raises(ConfigError, match="leave Normalize and Rescale out"):
        normalised([A.RandomApply([A.Rescale()])], Preprocessing(), "nchw")


def test_a_model_of_one_channel_gets_grey_images_with_one_mean():
    out = normalised([], Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.25,) * 3), "nchw", channels=1)(WHITE)
    assert out.shape == (4, 1, 16, 16)
    assert out.round(decimals=4).unique().tolist() == [2.0]
