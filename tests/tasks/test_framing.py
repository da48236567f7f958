from dataclasses import replace

import numpy as np
import pytest
import timm
from PIL import Image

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


@pytest.mark.parametrize("shape", [(32, 128), (50, 300), (90, 70)])
@pytest.mark.parametrize("crop_fraction", [1.0, 0.875])
def test_a_wide_model_sees_what_timm_would_show_it(shape, crop_fraction):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 9, 3), np.uint8)
    image = Image.fromarray(coarse).resize(shape[::-1], Image.Resampling.BILINEAR)
    expected = timm.data.create_transform((3, 32, 128), crop_pct=crop_fraction, interpolation="bilinear")(image)
    found = Framing(Preprocessing(size=(32, 128), crop_fraction=crop_fraction)).pipeline()([np.asarray(image)])[0]
    assert (found - expected).abs().max() < 0.05
