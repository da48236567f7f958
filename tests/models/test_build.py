import copy
import json

import huggingface_hub.constants
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from visgraft import VisgraftError, build_model
from visgraft.models import MODELS, ModelSpec, Preprocessing, graft_model, read_model, save_model
from visgraft.models.convert import convert_weights
from visgraft.models.head import head_names


@MODELS.register
def build_test_net(width=4):
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("resnet10t", {}),
        ("vit_tiny_patch16_224", {"depth": 1}),
        ("torchvision.models:squeezenet1_1", {}),
        ("transformers/vit", {"num_hidden_layers": 1, "hidden_size": 48}),
        ("build_test_net", {"width": 6}),
    ],
)
def test_classes_channels_and_size_mean_the_same_everywhere(name, options):
    graft = graft_model(name, weights=False, num_classes=7, in_channels=1, image_size=(48, 64), options=options)
    assert graft.module.eval()(torch.rand(2, 1, 48, 64)).shape == (2, 7)
    assert (graft.plan, graft.preprocessing.size, len(graft.preprocessing.mean)) == (None, (48, 64), 1)


def test_an_import_path_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "nets_of_my_own.py").write_text(
        "import torch\ndef make(num_classes=2): return torch.nn.Linear(3, num_classes)"
    )
    monkeypatch.chdir(tmp_path)
    assert build_model("nets_of_my_own:make", num_classes=5).out_features == 5


@pytest.mark.parametrize(
    ("name", "arguments", "hint"),
    [
        ("resnet_18", {}, "Did you mean resnet18"),
        ("ResNet50", {}, "Did you mean resnet50"),
        ("resnet18.a9_in1k", {}, r"Did you mean resnet18\.a"),
        ("swin_t", {}, r"torchvision\.models:swin_t"),
        ("microsoft/resnet-50", {}, "hf:microsoft/resnet-50"),
        ("torchvision.models:resnet19", {}, "resnet18"),
        ("transformers/maskformer", {}, "name a timm model"),
        ("build_test_net", {"options": {"widht": 3}}, "Did you mean width"),
        ("resnet10t", {"options": {"colour": 3}}, "colour"),
        ("resnet10t", {"num_classes": -1}, "0 or more"),
        ("resnet10t", {"out_indices": [1]}, "features_only"),
    ],
)
def test_mistakes_get_a_hint(name, arguments, hint):
    with pytest.raises(VisgraftError, match=hint):
        build_model(name, False, **arguments)


def test_without_a_network_the_message_gives_both_ways_on(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(VisgraftError, match=r"--weights FILE.*--set model\.pretrained=false"):
        build_model("resnet18")


@pytest.fixture
def repository(tmp_path):
    """A folder as timm publishes it."""
    model = timm.create_model("vit_tiny_patch16_224", depth=1, num_classes=3, img_size=32).eval()
    settings = {
        "input_size": [3, 32, 32],
        "fixed_input_size": True,
        "crop_pct": 0.8,
        "mean": [0.1] * 3,
        "std": [0.2] * 3,
    }
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 3, "model_args": {"depth": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": settings}))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    return tmp_path, model


def test_a_pretrained_head_never_passes_for_the_users_classes(repository):
    folder, original = repository
    graft = graft_model(folder, num_classes=3)
    assert torch.equal(graft.module.pos_embed, original.pos_embed)
    assert not torch.equal(graft.module.head.weight, original.head.weight)
    assert set(graft.plan.initialised) == {"head.weight", "head.bias"}
    assert torch.equal(build_model(folder).head.weight, original.head.weight)


def test_preprocessing_comes_with_the_weights(repository):
    graft = graft_model("vit_tiny_patch16_224", weights=repository[0], num_classes=2, options={"depth": 1})
    assert graft.preprocessing == Preprocessing((32, 32), 0.8, "center", "bicubic", (0.1,) * 3, (0.2,) * 3)
    assert graft.module(torch.rand(1, 3, 32, 32)).shape == (1, 2)


def test_timm_converts_its_own_weights_for_another_size(tmp_path):
    name, options = "swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [1] * 4}
    (tmp_path / "config.json").write_text(
        json.dumps({"architecture": name, "num_classes": 1000, "model_args": options})
    )
    weights = timm.create_model(name, **options).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    theirs = timm.create_model(name, True, pretrained_cfg_overlay={"state_dict": weights}, img_size=96, **options)
    torch.testing.assert_close(build_model(tmp_path, image_size=96).state_dict(), theirs.state_dict())


@pytest.mark.hub
def test_a_timm_name_gives_what_timm_gives():
    theirs = timm.create_model("resnet18", pretrained=True, in_chans=1)
    torch.testing.assert_close(build_model("resnet18", in_channels=1).state_dict(), theirs.state_dict())


@pytest.mark.hub
def test_a_transformers_backbone_gets_a_head():
    from transformers import AutoModel

    graft = graft_model("hf:facebook/dinov2-small", num_classes=5, image_size=56)
    assert graft.module(torch.rand(2, 3, 56, 56)).shape == (2, 5)
    assert graft.preprocessing == Preprocessing((56, 56), 0.875, "center", "bicubic")

    images = torch.rand(1, 3, 56, 56)
    expected = AutoModel.from_pretrained("facebook/dinov2-small")(images).pooler_output
    torch.testing.assert_close(build_model("hf:facebook/dinov2-small").eval()(images)[:, :384], expected)


FAMILIES = [
    ("resnet10t", {}),
    ("vit_tiny_patch16_224", {"depth": 1}),
    ("deit_tiny_distilled_patch16_224", {"depth": 1}),
    ("torchvision.models:squeezenet1_1", {}),
    ("transformers/vit", {"num_hidden_layers": 1, "hidden_size": 48}),
    ("build_test_net", {}),
]


@pytest.mark.parametrize(("name", "options"), FAMILIES)
@pytest.mark.parametrize(
    ("outputs", "arguments", "is_kept"),
    [(1, {}, True), (3, {}, False), (1, {"new_head": True}, False), (1, {"task": "other"}, False)],
)
def test_a_head_of_one_output_is_kept_only_for_its_own_use(name, options, outputs, arguments, is_kept):
    common = {"image_size": 32, "options": options}
    source = build_model(name, False, outputs, **common).state_dict()
    graft = graft_model(name, weights=source, num_classes=1, **common, **arguments)
    assert graft.module.eval()(torch.rand(2, 3, 32, 32)).shape == (2, 1)
    head = {f"{layer}.{part}" for layer in head_names(graft.module) for part in ("weight", "bias")}
    assert set(graft.plan.initialised) == (set() if is_kept else head)
    assert all(torch.equal(value, source[key]) for key, value in graft.module.state_dict().items() if key not in head)


def test_a_model_file_of_another_task_gives_no_head_but_converts_whole(tmp_path):
    original, path = build_model("build_test_net", False, 2), tmp_path / "a"
    save_model(original, ModelSpec(model="build_test_net", task="other", classes=["x", "y"]), path)
    assert graft_model("build_test_net", weights=path, num_classes=2).plan.initialised == ("3.weight", "3.bias")
    convert_weights(path, "build_test_net", tmp_path / "b")
    module, spec = read_model(tmp_path / "b")
    assert (spec.task, spec.classes) == ("other", ["x", "y"])
    torch.testing.assert_close(module.state_dict(), original.state_dict())


def test_a_new_head_replaces_one_that_a_factory_loaded_itself(monkeypatch):
    trained = build_test_net()
    monkeypatch.setitem(vars(nn), "trained_net", lambda: copy.deepcopy(trained))
    module = graft_model("torch.nn:trained_net", num_classes=10, new_head=True).module
    assert torch.equal(module[0].weight, trained[0].weight) and not torch.equal(module[3].weight, trained[3].weight)


def test_a_folder_does_not_hide_a_models_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet10t").mkdir()
    assert type(build_model("resnet10t", False)).__name__ == "ResNet"
