"""Checking by default: against the source's own network, its config, and BatchNorm's statistics."""

import json
import random

import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from weight_models import chain, refusal, small_resnet, small_vit, their_vit
from weight_oracle import error, images, output, randomise, shuffled

from visgraft import WeightPlan, build_model, load_weights, match_weights
from visgraft.weights import described


def saved(model, folder, **changes):
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


@pytest.fixture(params=["built", "read"])
def evidence(request, monkeypatch):
    """With and without transformers, and what a sound load then reaches."""
    if request.param == "read":
        monkeypatch.setattr(described, "find_spec", lambda name: None)
    return "output" if request.param == "built" else "consistent"


@pytest.mark.parametrize("file", ["", "model.safetensors"])
def test_a_model_that_agrees_with_the_config(tmp_path, evidence, file):
    source, model = their_vit(), small_vit()
    plan = load_weights(model, saved(source, tmp_path, layer_norm_eps=1e-12) / file)
    assert plan.evidence == evidence and "config.json" in str(plan) and error(model, source, images()) < 2e-5
    plan.save(tmp_path / "plan.json")
    assert WeightPlan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("stated", "option", "mend"),
    [
        ({"num_attention_heads": 3}, "num_heads=3", {"num_heads": 3}),
        ({"hidden_act": "quick_gelu"}, "act_layer='quick_gelu'", {"act_layer": "quick_gelu"}),
        ({"hidden_act": "relu"}, "act_layer='relu'", {"act_layer": "relu"}),
        ({"layer_norm_eps": 0.05}, "model.options.eps=0.05", {"eps": 0.05}),
    ],
)
def test_a_difference_is_refused_with_the_option_that_mends_it(tmp_path, evidence, stated, option, mend):
    folder = saved(their_vit(), tmp_path, **stated)
    message = refusal(small_vit(), folder)
    assert "config.json" in message and option in message
    assert load_weights(small_vit(), folder, check=False).evidence == "names"
    options = {"patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2} | mend
    model = build_model("vit_tiny_patch16_224", folder, 10, image_size=32, options=options)
    assert error(model, transformers.ViTForImageClassification.from_pretrained(folder), images()) < 2e-5


def test_equal_names_do_not_excuse_another_config(tmp_path):
    assert "num_attention_heads=3" in refusal(their_vit(), saved(their_vit(), tmp_path, num_attention_heads=3))


def test_the_models_own_config_runs_nothing(tmp_path):
    model, runs = their_vit(), []
    model.register_forward_pre_hook(lambda *_: runs.append(1))
    save_file(model.state_dict(), saved(model, tmp_path) / "model.safetensors")
    assert load_weights(model, tmp_path).status == "exact" and not runs


@pytest.mark.parametrize("stated", [{"downsample_in_bottleneck": True}, {"hidden_act": "silu"}])
def test_a_resnet_of_another_make(tmp_path, evidence, stated):
    sizes = {"embedding_size": 64, "hidden_sizes": [32, 64, 96, 128], "depths": [1] * 4, "num_labels": 3}
    source = randomise(transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes)), images())
    model = timm.create_model("resnet50", layers=(1,) * 4, channels=(8, 16, 24, 32), num_classes=3)
    assert load_weights(model, saved(source, tmp_path)).evidence == evidence
    assert "config.json" in refusal(model, saved(source, tmp_path, **stated))


@pytest.mark.parametrize(
    ("options", "load_options"),
    [
        ({"num_classes": 3}, {}),
        ({"num_classes": 0}, {}),
        ({"num_classes": 2}, {"keep_classes": [4, 1]}),
        ({"img_size": 48}, {}),
        ({"in_chans": 1}, {}),
        ({"in_chans": 5}, {}),
    ],
)
def test_an_adapted_load_is_still_verified(tmp_path, options, load_options):
    folder = saved(their_vit(), tmp_path)
    assert match_weights(small_vit(**options), folder, **load_options).status == "verified"
    assert "head count" in refusal(small_vit(num_heads=3, **options), folder, **load_options)


def test_layers_before_what_is_skipped_are_still_compared(tmp_path):
    folder = saved(their_vit(depth=4), tmp_path)
    plan = load_weights(small_vit(), folder, skip=["vit.encoder.layer.3"])
    assert plan.evidence == "consistent" and "not tested" in plan.grounds
    assert "head count" in refusal(small_vit(num_heads=3), folder, skip=["vit.encoder.layer.3"])


def test_a_model_that_normalises_its_own_input(tmp_path):
    model = chain(scale=nn.Hardtanh(-0.5, 0.5), net=small_vit())
    assert load_weights(model, saved(their_vit(), tmp_path)).status == "verified"


def test_timm_builds_the_source_from_its_config(tmp_path):
    arguments = {"patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 10, "model_args": arguments}
    config["pretrained_cfg"] = {"input_size": [3, 32, 32], "fixed_input_size": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(randomise(small_vit()).state_dict(), tmp_path / "model.safetensors")
    assert load_weights(their_vit(), tmp_path).status == "verified"
    assert "num_heads=2" in refusal(small_vit(num_heads=4), tmp_path)


@pytest.mark.parametrize(
    "text", ['{"model_type": "resnet"}', '{"model_type": 7}', '{"lr": 1}', "[", '{"architecture": 1}']
)
def test_a_config_of_something_else_is_passed_over(tmp_path, text):
    torch.save(their_vit().state_dict(), tmp_path / "last.pth")
    (tmp_path / "config.json").write_text(text)
    assert load_weights(small_vit(), tmp_path / "last.pth").evidence == "names"


def test_a_config_reaches_nothing_outside(tmp_path):
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    asks = {"auto_map": {"AutoModel": "evil.Model"}, "_attn_implementation": "org/kernel", "backbone": "word"}
    assert load_weights(small_vit(), saved(their_vit(), tmp_path, **asks)).status == "verified"
    assert not (tmp_path / "ran").exists()
    assert "far larger" in load_weights(small_vit(), saved(their_vit(), tmp_path, num_hidden_layers=10**6)).grounds


def convnet(seed=0):
    units = [[nn.Conv2d(48 if place else 3, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()] for place in range(6)]
    model = nn.Sequential(*(layer for unit in units for layer in unit), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    randomise(model, None, seed)
    for convolution, norm, _ in units:
        convolution.bias.data.normal_(0, 2, generator=torch.Generator().manual_seed(len(units) + seed))
        norm.train().momentum, seed = 1.0, seed + 1
    model(images(16, 8))
    return model.eval()


def test_stored_statistics_show_a_norm_behind_the_wrong_layer():
    def named(norm_numbers):
        names = {str(3 * place): f"conv{place}" for place in range(6)}
        names |= {str(3 * place + 1): f"norm{number}" for place, number in enumerate(norm_numbers)}
        return {
            names[name.split(".")[0]] + name[name.index(".") :]: value for name, value in shuffled(convnet()).items()
        }

    photos = images(16, 4) * 0.8 + 0.1
    assert load_weights(convnet(9), named(range(6)), images=photos).evidence == "consistent"
    assert load_weights(convnet(9), named(range(6))).evidence == "names"
    assert "paired wrongly" in refusal(convnet(9), named([0, 1, 2, 4, 3, 5]), images=photos)
    # Statistics that were never measured prove nothing either way.
    unmeasured = {name: torch.randn(48) if "mean" in name else value for name, value in named(range(6)).items()}
    assert load_weights(convnet(9), unmeasured, images=photos).evidence == "names"


def test_a_trace_leaves_no_mark():
    """LeViT keeps the attention biases of its first run in eval mode."""
    source, model = (timm.create_model("levit_128s", depth=(1, 1, 1), img_size=64, num_classes=3) for _ in range(2))
    tensors = {
        name.replace("stages", "levels"): value for name, value in shuffled(randomise(source, images(64))).items()
    }
    model.train().stem.eval()
    state = torch.get_rng_state()
    load_weights(model, tensors)
    assert model.training and not model.stem.training and torch.equal(state, torch.get_rng_state())
    load_weights(model.eval(), tensors, check=(images(64), output(source, images(64))))
    assert error(model, source, images(64)) == 0


def test_a_timm_model_with_other_options_than_its_config(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "test_resnet", "num_classes": 1000}')
    save_file(randomise(timm.create_model("test_resnet"), images()).state_dict(), tmp_path / "model.safetensors")
    assert load_weights(timm.create_model("test_resnet", num_classes=3, drop_path_rate=0.1), tmp_path).status == "exact"
    assert "act_layer='relu'" in refusal(timm.create_model("test_resnet", act_layer="silu"), tmp_path)
    assert "global_pool='avg'" in refusal(timm.create_model("test_resnet", global_pool="max"), tmp_path)


def test_an_eps_is_not_blamed_for_another_pooling(tmp_path):
    folder = saved(their_vit(), tmp_path, layer_norm_eps=1e-12)
    message = refusal(small_vit(global_pool="avg", fc_norm=False), folder)
    assert "global_pool='token'" in message and "eps=" not in message


class Siamese(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.register_buffer("calls", torch.zeros(()), persistent=False)

    def forward(self, one, other):
        self.calls += random.random()
        return self.net(one) - self.net(other)


def test_a_model_of_two_images(tmp_path):
    folder, model, state = saved(their_vit(), tmp_path), Siamese(small_vit()), random.getstate()
    assert load_weights(model, folder).status == "verified" and model.calls == 0 and random.getstate() == state
    assert "head count" in refusal(Siamese(small_vit(num_heads=3)), folder)


@pytest.mark.parametrize("batch", [1, 3])
def test_an_onnx_graph_of_one_batch_size_under_a_new_head(tmp_path, batch):
    source = small_resnet()
    options = {"dynamo": False, "do_constant_folding": False}
    torch.onnx.export(source, (images(count=batch),), tmp_path / "net.onnx", **options)
    assert load_weights(small_resnet(classes=3, seed=1), tmp_path / "net.onnx").status == "verified"


def test_a_head_of_zeros_neither_hides_nor_fakes_a_difference(tmp_path):
    source = their_vit()
    for parameter in source.classifier.parameters():
        parameter.data.zero_()
    assert load_weights(small_vit(), saved(source, tmp_path)).evidence == "consistent"
    assert "head count" in refusal(small_vit(num_heads=3), tmp_path)
