import pytest
import torch
from torch import nn

from visgraft import WeightsError, load_weights

IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
WRITERS = {
    "pickled": torch.save,
    "in-a-checkpoint": lambda model, path: torch.save({"model": model, "epoch": 3}, path),
    "traced": lambda model, path: torch.jit.trace(model, IMAGES).save(path),
    "scripted": lambda model, path: torch.jit.script(model).save(path),
}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def net(stride=(2, 1), padding=1, dilation=1, eps=0.1, last_eps=1e-5):
    first = nn.Conv2d(3, 4, 3, stride, padding, dilation)
    return nn.Sequential(first, nn.BatchNorm2d(4, eps), nn.Conv2d(4, 6, 1), nn.GroupNorm(2, 6, last_eps)).eval()


@pytest.fixture(params=WRITERS.values(), ids=WRITERS)
def path(request, tmp_path):
    torch.manual_seed(0)
    request.param(net(), tmp_path / "a.pt")
    return tmp_path / "a.pt"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stride": 2}, r"at 0, the stride is \(2, 1\) in the file and 2 in the model"),
        ({"padding": 0}, "at 0, the padding is 1 in the file and 0 in"),
        ({"dilation": 2}, "at 0, the dilation is 1 in the file and 2 in"),
        ({"eps": 1e-5}, "at 1, the eps is 0.1 in the file and 1e-05 in"),
        ({"last_eps": 0.1}, "at 3, the eps is 1e-05 in the file and 0.1 in"),
    ],
)
def test_another_setting_is_refused(path, options, cause):
    with pytest.raises(WeightsError, match=cause):
        load_weights(net(**options), path)
    assert load_weights(net(**options), path, check=False).evidence == "names"


def test_an_eps_that_does_not_show_is_let_through(path):
    plan = load_weights(net(eps=0.100001), path)
    assert plan.evidence == "consistent" and "the file agrees on stride, padding, dilation, eps" in plan.grounds


def test_a_model_may_pad_before_the_layer(path):
    load_weights(origin := net(), path)
    load_weights(model := nn.Sequential(nn.ZeroPad2d(1), net(padding=0)), path)
    torch.testing.assert_close(model(IMAGES), origin(IMAGES))
