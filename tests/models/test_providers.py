"""A source of models that is defined here and only added to the table."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from visgraft import VisgraftError, build_model
from visgraft.models import ModelSpec, graft_model, read_model, save_model
from visgraft.models.blueprint import Blueprint
from visgraft.models.provider import ModelProvider
from visgraft.models.providers import PROVIDERS

IMAGES = torch.linspace(-1, 1, 2 * 3 * 16 * 16).view(2, 3, 16, 16)


class Toys(ModelProvider):
    def owns(self, name):
        return name.startswith("toy/")

    def construct(self, name, options):
        width = int(name.removeprefix("toy/"))
        body = [nn.Conv2d(options.get("in_channels", 3), width, 3, 2, 1), nn.Conv2d(width, 2 * width, 3, 2, 1)]
        head = nn.Linear(2 * width, options.get("num_classes", 2))
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)

    def describe_repository(self, location):
        if not (card := location.read_json("toy.json")):
            return None
        preprocessing = {"size": (16, 16), "mean": (0.5,) * 3, "std": (0.5,) * 3}
        options = card.get("options", {}) | {"num_classes": len(card["labels"])}
        return Blueprint(f"toy/{card['width']}", options, None, preprocessing, card["labels"], card["task"])


@pytest.fixture(autouse=True)
def toys():
    PROVIDERS.append(provider := Toys())
    yield
    PROVIDERS.remove(provider)


def publish(folder, **card):
    model = build_model("toy/4", False, 3)
    save_file(model.state_dict(), folder / "model.safetensors")
    (folder / "toy.json").write_text(json.dumps({"width": 4, "labels": list("abc"), "task": "juggle"} | card))
    return model


def test_it_builds_saves_and_loads(tmp_path):
    graft = graft_model("toy/4", weights=False, num_classes=3, image_size=16)
    spec = ModelSpec(model=graft.name, options=graft.options, classes=list("abc"), preprocessing=graft.preprocessing)
    save_model(graft.module, spec, tmp_path / "model.safetensors")
    module, read = read_model(tmp_path)
    assert read == spec
    assert torch.equal(module(IMAGES), graft.module(IMAGES))
    backbone = build_model(tmp_path, features_only=True)
    assert (backbone.channels, backbone.strides) == ([4, 8], [2, 4])
    assert torch.equal(backbone(IMAGES)[1], module[:2](IMAGES))


def test_its_repository_gives_the_model_and_its_task(tmp_path):
    original = publish(tmp_path)
    module, spec = read_model(tmp_path)
    assert (spec.model, spec.task, spec.classes, spec.preprocessing.size) == ("toy/4", "juggle", list("abc"), (16, 16))
    assert torch.equal(module(IMAGES), original(IMAGES))
    graft = graft_model(tmp_path, num_classes=3)
    assert set(graft.plan.initialised) == {"4.weight", "4.bias"}
    assert torch.equal(graft.module[1].weight, original[1].weight)


def test_its_repository_needs_trust_like_any_other(tmp_path):
    publish(tmp_path, options={"checkpoint_path": "elsewhere"})
    with pytest.raises(VisgraftError, match="--trust-code"):
        read_model(tmp_path)
