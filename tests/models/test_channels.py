import pytest
import timm
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models._utils import _make_divisible

from visgraft.models import graft_model, make_divisible
from visgraft.models.channels import input_channels


@given(st.floats(0, 4096), st.integers(1, 64), st.none() | st.integers(1, 64))
def test_it_rounds_as_torchvision_does(value, divisor, minimum):
    assert make_divisible(value, divisor, minimum) == _make_divisible(value, divisor, minimum)


class _MakesItsOwnGrey(nn.Sequential):
    def forward(self, images):
        return super().forward(images.mean(dim=1, keepdim=True))


@pytest.mark.parametrize(
    ("build", "channels"),
    [
        (lambda: timm.create_model("test_resnet"), 3),
        (lambda: timm.create_model("test_resnet", in_chans=1), 1),
        (lambda: timm.create_model("test_resnet", in_chans=4), 4),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(32 * 32, 2)), 1),
        (lambda: nn.Sequential(nn.Flatten(), nn.LazyLinear(2)), 3),
        (lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(12, 2, 1)), 3),
        (lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(4, 2, 1)), 1),
        (lambda: _MakesItsOwnGrey(nn.Conv2d(1, 2, 1)), 3),
        (lambda: nn.Sequential(nn.Conv2d(1, 2, 64)), 1),
    ],
)
def test_a_built_model_shows_its_channels(build, channels):
    assert input_channels(build(), (32, 32)) == channels


def test_a_factory_of_grey_models_gets_a_normalisation_of_one_value(monkeypatch):
    monkeypatch.setitem(vars(nn), "grey_net", lambda: nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten(), nn.Linear(2, 2)))
    graft = graft_model("torch.nn:grey_net", weights=False, num_classes=3, image_size=8)
    assert graft.preprocessing.mean == pytest.approx([0.449])
