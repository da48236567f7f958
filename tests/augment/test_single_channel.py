import numpy as np
import pytest
import torch
from PIL import Image

import visgraft
from visgraft import augment as A
from visgraft.augment.inputs import as_grey
from visgraft.core.errors import PipelineError

PHOTOS = np.random.default_rng(0).integers(0, 256, (5, 24, 20, 3), np.uint8)
GREY = np.stack([np.asarray(Image.fromarray(photo).convert("L")) for photo in PHOTOS])[..., None]
OPS = [A.RandomResizedCrop(12), np.flipud, A.ColorJitter(0.4, 0.4, 0.4), A.Normalize(0.4, 0.2), A.RandomErasing()]


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "channels_last"])
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_colour_images_give_what_pillows_grey_ones_do(backend, layout):
    pipeline = A.Pipeline([A.SingleChannel(), *OPS], backend, layout=layout)
    expected = A.Pipeline(OPS, backend, layout=layout)(GREY, seed=3)
    with_alpha = np.concatenate([PHOTOS, GREY], axis=3)
    for images in (PHOTOS, list(PHOTOS), with_alpha, GREY):
        assert torch.equal(pipeline(images, seed=3), expected)
    assert torch.equal(pipeline.batch(list(PHOTOS), seed=3).images, expected)


def test_tensors_turn_to_the_same_grey_as_arrays():
    assert np.array_equal(as_grey(torch.from_numpy(PHOTOS)), GREY)
    assert np.array_equal(torch.stack(as_grey(list(torch.from_numpy(PHOTOS)))), GREY)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"pad": True}])
def test_a_loader_delivers_one_channel(options):
    pipeline = A.Pipeline([A.SingleChannel(), A.Normalize(0.5, 0.5)])
    [batch] = visgraft.Loader([(photo, 0) for photo in PHOTOS], pipeline, shuffle=False, **options).epoch(0)
    torch.testing.assert_close(batch.images, torch.from_numpy(GREY).permute(0, 3, 1, 2) / 127.5 - 1)


def test_it_is_saved_and_stays_in_a_modules_evaluation(tmp_path):
    A.Pipeline([A.SingleChannel(), A.HorizontalFlip()], layout="nhwc", dtype="uint8").save(tmp_path / "grey.yaml")
    assert np.array_equal(A.Module(A.Pipeline.load(tmp_path / "grey.yaml")).eval()(PHOTOS), GREY)


@pytest.mark.parametrize(
    "ops",
    [[A.ColorJitter(hue=0.1), A.SingleChannel()], [A.Rescale(), A.SingleChannel()], [A.RandomApply(A.SingleChannel())]],
)
def test_it_must_come_first(ops):
    with pytest.raises(PipelineError, match="must be the first op"):
        A.Pipeline(ops)
