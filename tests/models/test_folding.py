import pytest
import timm
import torch
from torch import nn

from visgraft import freeze
from visgraft.models.folding import foldable_pairs, folded


def calibrated(model):
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)
    return model.eval()


class Shortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4)

    def forward(self, images):
        values = self.conv(images)
        return self.norm(values) + values


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_folding_keeps_outputs_and_leaves_no_trace(name):
    model, images = calibrated(timm.create_model(name)), torch.randn(2, 3, 32, 32)
    expected, before = model(images), {key: value.clone() for key, value in model.state_dict().items()}
    pairs = foldable_pairs(model, images[:1])
    assert len(pairs) == sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())
    with folded(pairs):
        torch.testing.assert_close(model(images), expected, atol=1e-4 * expected.abs().max().item(), rtol=0)
    assert torch.equal(model(images), expected)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_training_folds_only_what_is_frozen():
    model = calibrated(timm.create_model("test_resnet"))
    freeze(model, "layer1")
    pairs = foldable_pairs(model, torch.randn(1, 3, 32, 32), frozen_only=True)
    assert pairs and {layer for pair in pairs for layer in pair} <= set(model.layer1.modules())


@pytest.mark.parametrize("model", [Shortcut(), nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(True), nn.BatchNorm2d(4))])
def test_a_convolution_that_feeds_anything_else_is_left_alone(model):
    assert foldable_pairs(calibrated(model), torch.randn(1, 3, 8, 8)) == []
