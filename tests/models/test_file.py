import json
from dataclasses import asdict
from pathlib import Path

import huggingface_hub.constants
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from visgraft import VisgraftError
from visgraft.core.pixel_rules import FIRST_RULES
from visgraft.models import MODELS, ModelSpec, Preprocessing, graft_model, read_model, save_model
from visgraft.models.published import describe_published
from visgraft.weights.checkpoint import Checkpoint
from visgraft.weights.sources import locate

FIXTURES = Path(__file__).parents[1] / "fixtures"
TINY_VIT = {"num_hidden_layers": 1, "hidden_size": 24, "intermediate_size": 8, "hidden_act": "relu"}


@MODELS.register
def tied_test_net():
    model = nn.Sequential(
        nn.Conv2d(3, 3, 3), nn.Conv2d(3, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    )
    model[1].weight = model[0].weight
    return model


def described(name, **options):
    graft = graft_model(name, weights=False, num_classes=2, image_size=32, options=options)
    classes = ["café", "not utf-8 \udce9"]
    spec = ModelSpec(model=graft.name, options=graft.options, classes=classes, preprocessing=graft.preprocessing)
    return graft.module.eval(), spec


def write_with_spec(path, **changes):
    content = json.loads(ModelSpec(model="resnet10t", classes=["a", "b"]).to_metadata()["visgraft"]) | changes
    save_file({"weight": torch.ones(2)}, path, {"visgraft": json.dumps(content)})
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"depth": 1, "global_pool": "avg", "drop_path_rate": 0.1}),
        ("torchvision.models:squeezenet1_1", {}),
        ("transformers/vit", TINY_VIT),
        ("tied_test_net", {}),
    ],
)
def test_a_model_comes_back_without_a_network(tmp_path, monkeypatch, name, options):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    module, spec = described(name, **options)
    save_model(module, spec, tmp_path / "model.safetensors")
    images, random_state = torch.rand(2, 3, 32, 32), torch.get_rng_state()
    for source in (tmp_path, tmp_path / "model.safetensors"):
        again, same_spec = read_model(source)
        assert same_spec == spec
        assert torch.equal(again(images), module(images))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_equal_weights_give_equal_bytes(tmp_path):
    module, spec = described("tied_test_net")
    save_model(module, spec, tmp_path / "plain")
    module.to(memory_format=torch.channels_last)
    save_model(torch.compile(module, backend="eager"), spec, tmp_path / "wrapped")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "wrapped").read_bytes()


def test_a_file_of_version_1_still_opens():
    module, spec = read_model(FIXTURES / "model_v1.safetensors")
    truth = json.loads((FIXTURES / "model_v1.json").read_text())
    assert (spec.classes, spec.preprocessing.size) == (["cat", "dog"], (8, 8))
    images = torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)
    assert module(images)[0].tolist() == pytest.approx(truth["output_for_a_ramp"], abs=1e-6)


def test_a_file_has_only_the_fields_of_the_lowest_version_that_holds_it():
    plain, tagged = (
        json.loads(
            ModelSpec(model="a", classes=["a"], thresholds=each, pixel_rules=FIRST_RULES).to_metadata()["visgraft"]
        )
        for each in (None, (0.3,))
    )
    assert (plain["version"], sorted(plain)) == (1, ["classes", "model", "options", "preprocessing", "task", "version"])
    assert tagged == plain | {
        "version": 2,
        "thresholds": [0.3],
        "output_scale": None,
        "pixel_rules": asdict(FIRST_RULES),
        "license": None,
    }


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": 3, "task": "unheard-of"}, "format version 3.*Upgrade"),
        ({"thresholds": [0.5]}, "damaged.*one entry for each"),
        ({"thresholds": [0.5, 7]}, "damaged.*probability"),
        ({"output_scale": {"centre": [0, 0], "spread": [1, 0], "log": [False, False]}}, "damaged.*positive spread"),
        ({"pixel_rules": {"levels": [9, 9]}}, "damaged.*levels"),
        ({"classes": 3}, "damaged.*classes"),
        ({"preprocessing": {"size": [10**6, 10**6]}}, "damaged.*size"),
        ({"model": "vit_tiny_patch16_224", "options": {"depth": 100_000}}, "far larger than its weights"),
    ],
)
def test_a_wrong_description_is_refused(tmp_path, changes, cause):
    with pytest.raises(VisgraftError, match=cause):
        read_model(write_with_spec(tmp_path / "a", **changes))


def test_weights_without_a_description(tmp_path):
    save_file({"weight": torch.ones(2)}, tmp_path / "a")
    with pytest.raises(VisgraftError, match="visgraft weights convert"):
        read_model(tmp_path / "a")


def test_a_file_that_lacks_its_head_is_refused(tmp_path):
    module, spec = described("tied_test_net")
    save_model(module[:-1], spec, tmp_path / "a")
    with pytest.raises(VisgraftError, match=r"4\.weight"):
        read_model(tmp_path / "a")


def test_an_import_path_needs_trust(tmp_path, monkeypatch):
    code = "import torch\nopen('ran', 'w').close()\ndef make(num_classes): return torch.nn.Linear(3, num_classes)"
    (tmp_path / "strangers_net.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    save_model(nn.Linear(3, 2), ModelSpec(model="strangers_net:make", classes=["a", "b"]), "a")
    for use in (read_model, lambda source: graft_model(source, num_classes=2)):
        with pytest.raises(VisgraftError, match="--trust-code"):
            use("a")
    assert not Path("ran").exists()
    assert read_model("a", trust_code=True)[0].out_features == 2


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("local-dir:elsewhere", {}),
        ("torchvision.models:get_model", {}),
        ("resnet10t", {"pretrained": True}),
        ("resnet10t", {"checkpoint_path": "elsewhere"}),
        ("resnet10t", {"pretrained_cfg_overlay": {"file": "elsewhere"}}),
        ("torchvision.models:resnet18", {"weights": "DEFAULT"}),
        ("transformers/vit", {"attn_implementation": "org/kernel"}),
        ("transformers/vit", {"hidden_act": "org/kernel"}),
        ("tied_test_net", {"anything": "elsewhere"}),
    ],
)
def test_names_and_options_that_reach_out_need_trust(tmp_path, monkeypatch, model, options):
    monkeypatch.setattr("visgraft.models.file.construct", lambda *_: pytest.fail("the model was built"))
    with pytest.raises(VisgraftError, match="--trust-code"):
        read_model(write_with_spec(tmp_path / "a", model=model, options=options))


def test_a_folder_that_transformers_saved(tmp_path):
    import transformers

    config = transformers.ViTConfig(**TINY_VIT, image_size=32, id2label={0: "hen", 1: "fox", 2: "owl"})
    theirs = transformers.ViTForImageClassification(config).eval()
    theirs.save_pretrained(tmp_path)
    with pytest.raises(VisgraftError, match="preprocessor_config"):
        read_model(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    module, spec = read_model(tmp_path)
    images = torch.rand(2, 3, 32, 32)
    torch.testing.assert_close(module(images), theirs(images).logits)
    assert spec.classes == ["hen", "fox", "owl"]
    assert spec.preprocessing == Preprocessing((32, 32), 1.0, "squash", "bilinear", (0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize(
    ("problem", "task"),
    [(None, "classify"), ("multi_label_classification", "multilabel"), ("regression", "regress")],
)
def test_a_transformers_folder_tells_its_task(tmp_path, problem, task):
    config = {"model_type": "vit", "architectures": ["ViTForImageClassification"], "problem_type": problem}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert describe_published(locate(tmp_path), Checkpoint({}, "mapping", "none"), trust_code=False).task == task


@pytest.mark.hub
def test_classifiers_on_the_hub(tmp_path):
    from transformers import AutoModelForImageClassification

    images = torch.rand(1, 3, 64, 64)
    module, spec = read_model("hf:timm/resnet18.a1_in1k")
    torch.testing.assert_close(module(images), timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(images))
    assert (spec.classes[1].split(",")[0], spec.preprocessing.crop_fraction) == ("goldfish", 0.95)

    module, spec = read_model("hf:microsoft/resnet-50")
    theirs = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    torch.testing.assert_close(module(images), theirs(images).logits)
    assert spec.classes == list(theirs.config.id2label.values())
    save_model(module, spec, tmp_path / "a")
    assert read_model(tmp_path / "a")[1] == spec

    with pytest.raises(VisgraftError, match="backbone with no classes"):
        read_model("hf:facebook/dinov2-small")
