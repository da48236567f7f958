from dataclasses import replace

import numpy as np
import pytest

from visgraft.core.errors import ConfigError, PipelineError
from visgraft.models import Preprocessing
from visgraft.tasks.framing import Framing

WHITE = np.full((4, 16, 16, 3), 255, np.uint8)
ERASE = {"RandomErasing": {"p": 1.0, "scale": (0.2, 0.3)}}


def always(*ops):
    return {"RandomApply": {"ops": list(ops), "p": 1}}


def normalised(ops, preprocessing, **options):
    return Framing(replace(preprocessing, size=(16, 16)), **options).pipeline(ops)


@pytest.mark.parametrize(
    "op",
    [
        ERASE,
        always(ERASE),
        {
            "RandomChoice": {
                "choices": [ERASE, ["HorizontalFlip", always({"CutOut": {"length": 16, "num_patches": 8}})]]
            }
        },
    ],
)
def test_an_erased_box_has_the_mean_colour_however_deep_its_op_lies(op):
    out = normalised([op], Preprocessing(mean=(0.5,) * 3, std=(0.5,) * 3))(WHITE)
    assert out.round(decimals=4).unique().tolist() == [0.0, 1.0]


def test_a_colour_op_nested_with_erasing_is_refused():
    with pytest.raises(PipelineError, match="ColorJitter cannot follow Normalize"):
        normalised([always({"ColorJitter": {"brightness": 0.4}}, ERASE)], Preprocessing())


def test_a_nested_normalisation_is_refused():
    with pytest.raises(ConfigError, match="leave Normalize and Rescale out"):
        normalised([always("Rescale")], Preprocessing())


def test_a_model_of_one_channel_gets_grey_images_with_one_mean():
    out = normalised([], Preprocessing(mean=(0.4, 0.5, 0.6), std=(0.25,) * 3), channels=1)(WHITE)
    assert out.shape == (4, 1, 16, 16)
    assert out.round(decimals=4).unique().tolist() == [2.0]
