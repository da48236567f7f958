import json

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from visgraft import build_model
from visgraft.models import graft_model
from visgraft.models.head import find_head, head_names


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: timm.create_model("convnext_atto"), "head.fc"),
        (lambda: timm.create_model("resnet10t", num_classes=0), None),
        (lambda: timm.create_model("resnet10t", features_only=True), None),
        (lambda: timm.create_model("deit_tiny_distilled_patch16_224", depth=1), None),
        (torchvision.models.squeezenet1_1, "classifier.1"),
        (torchvision.models.mobilenet_v3_small, "classifier.3"),
        (lambda: build_model("torchvision.models:shufflenet_v2_x0_5", False, 0), None),
        (lambda: build_model("transformers/regnet", False, 3, options={"depths": [1] * 4}), "model.classifier.1"),
    ],
)
def test_heads_of_each_library(build, name):
    model = build()
    assert find_head(model) is (name and model.get_submodule(name))


class DefinedBackwards(nn.Module):
    def __init__(self):
        super().__init__()
        self.out, self.norm, self.hidden = nn.Linear(4, 2), nn.BatchNorm1d(4), nn.Linear(3, 4)

    def forward(self, x):
        return self.out(self.norm(self.hidden(x)))


def test_an_example_settles_it_and_changes_nothing():
    model = DefinedBackwards()
    assert find_head(model, example=torch.randn(2, 3)) is model.out
    assert model.norm.training
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("name", ["repvit_m0_9", "crossvit_tiny_240", "efficientvim_m1_dist"])
def test_with_as_many_new_classes_no_head_keeps_its_old_rows(tmp_path, name):
    if not timm.is_model(name):
        pytest.skip("an older timm")
    published = timm.create_model(name)
    heads = list(published.pretrained_cfg["classifier"])
    for head in heads:
        nn.init.constant_(published.get_submodule(head).weight, 7)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": name, **published.pretrained_cfg}))
    save_file(published.state_dict(), tmp_path / "model.safetensors")
    module = graft_model(tmp_path, num_classes=1000, check=False).module
    assert len(heads) > 1 and head_names(module) == heads
    assert all(module.get_submodule(head).weight.max() < 7 for head in heads)
