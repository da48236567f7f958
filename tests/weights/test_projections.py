"""Layers that one side stacks, splits, keeps as a bare matrix or saves elsewhere."""

import ast
import re

import pytest
import torch
import transformers
from timm import layers
from torch import nn
from weight_models import prefixed, refusal, small_resnet, small_vit
from weight_oracle import error, images, output, randomise, shuffled

from visgraft import load_weights, match_weights, read_weights

MLPS = {
    "apart": lambda **options: layers.SwiGLU(**options),
    "gate first": lambda **options: layers.SwiGLUPacked(**options | {"hidden_features": 80}),
    "gate last": lambda **options: layers.GluMlp(**options | {"hidden_features": 80}),
}


def gated(kind):
    model = small_vit(depth=2)
    for block in model.blocks:
        block.mlp = MLPS[kind](in_features=24, hidden_features=40, act_layer=nn.SiLU)
    return model


def spelled(source, *names):
    """The tensors with the gate and value under these names: each its own, or one for the two stacked."""
    tensors = shuffled(source)
    for name in [name for name in tensors if "fc1_g" in name]:
        gate, value = tensors.pop(name), tensors.pop(name.replace("fc1_g", "fc1_x"))
        stacked = torch.cat([value, gate] if names[0].startswith(("up", "b")) else [gate, value])
        parts = [gate, value] if names[1:] else [stacked]
        tensors |= {name.replace("fc1_g", new): part for new, part in zip(names, parts, strict=True)}
    return tensors


@pytest.mark.parametrize("kind", MLPS)
@pytest.mark.parametrize("names", ["gate_proj up_proj", "w1 w3", "weights_in", "gate_up_proj", "up_gate"])
def test_names_that_say_which_is_the_gate(kind, names):
    source, model = randomise(gated("apart")), gated(kind)
    load_weights(model, spelled(source, *names.split()))
    assert error(model, source, images()) < 2e-5


@pytest.mark.parametrize("kind", MLPS)
@pytest.mark.parametrize("names", ["lin3 lin1", "a", "b"])
def test_a_gate_that_nothing_tells_is_a_tie(kind, names):
    source, model = randomise(gated("apart")), gated(kind)
    tensors = spelled(source, *names.split())
    errors = []
    for offer in re.findall(r"rename=(\{.*?\})", refusal(model, tensors)):
        load_weights(model, tensors, rename=ast.literal_eval(offer))
        errors.append(error(model, source, images()))
    assert len(errors) == 2 and min(errors) < 2e-5 < 1e-2 < max(errors)
    load_weights(model := gated(kind), tensors, check=(images(), output(source, images())))
    assert error(model, source, images()) < 2e-5


def test_w12_is_the_first_two_layers_and_not_the_twelfth():
    source, model = randomise(gated("apart")), gated("gate first")
    load_weights(model, {name.replace("fc2", "w3"): tensor for name, tensor in spelled(source, "w12").items()})
    assert error(model, source, images()) < 2e-5


def test_the_models_own_names_for_gate_and_value_hold_under_other_blocks():
    source, model = randomise(gated("gate last")), gated("gate last")
    load_weights(model, {name.replace("blocks", "layers"): tensor for name, tensor in shuffled(source).items()})
    assert error(model, source, images()) == 0


class CrossAttention(nn.Module):
    def __init__(self, is_stacked):
        super().__init__()
        self.q = nn.Linear(4, 6)
        self.others = ["kv"] if is_stacked else ["k", "v"]
        for name in self.others:
            self.add_module(name, nn.Linear(8, 6 * len(name)))

    def forward(self, x):
        key, value = torch.cat([getattr(self, name)(x) for name in self.others], -1).chunk(2, -1)
        return nn.functional.scaled_dot_product_attention(self.q(x[..., :4]), key, value)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_keys_and_values_beside_a_query_of_another_width(is_stacked):
    source, model = randomise(CrossAttention(is_stacked)), CrossAttention(not is_stacked)
    load_weights(model, shuffled(source))
    assert error(model, source, torch.randn(2, 5, 8)) < 2e-5


class Projected(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body, self.proj = small_resnet()[:-1], nn.Parameter(torch.randn(64, width) / 8)

    def forward(self, x):
        return self.body(x) @ self.proj


@pytest.mark.parametrize("is_bare_in_file", [True, False])
@pytest.mark.parametrize("width", [10, 64])
def test_a_bare_matrix_is_a_linear_layer_and_a_square_one_needs_a_check(width, is_bare_in_file):
    linear = small_resnet(classes=width, seed=1)
    linear.fc.bias = linear.fc.bias if is_bare_in_file else None
    source, model = (Projected(width), linear) if is_bare_in_file else (linear, Projected(width))
    check = None
    if width == 64:
        assert "which of its axes" in refusal(model, shuffled(source))
        check = images(), output(source, images())
    assert load_weights(model, shuffled(source), check=check).initialised == ()
    assert error(model, source, images()) < 2e-5


def test_a_bare_matrix_does_not_lose_a_bare_bias():
    assert "offset" in refusal(small_resnet(), shuffled(Projected(10)) | {"offset": torch.randn(10)})


def test_a_head_in_a_state_dict_of_its_own():
    source, model = small_resnet(), small_resnet(seed=1)
    saved = {"model": source[:-1].state_dict(), "linear": source.fc.state_dict(), "loss": {"weight": torch.ones(10)}}
    assert read_weights(saved).keys() == saved["model"].keys()
    plan = match_weights(model, saved)
    plan.apply(model, saved)
    assert plan.set_aside == ("loss",) and error(model, source, images()) == 0
    assert load_weights(small_resnet(classes=3), saved).set_aside == ("linear", "loss")


def test_the_trained_head_is_taken_where_the_first_is_still_in_the_file():
    source, model, old = small_resnet(classes=3), small_resnet(classes=3, seed=1), small_resnet().fc
    tensors = source[:-1].state_dict() | prefixed("fc.", old.state_dict())
    for saved in (
        {"model": tensors, "classifier": source.fc.state_dict()},
        prefixed("backbone.", tensors) | prefixed("classifier.", source.fc.state_dict()),
    ):
        load_weights(model := small_resnet(classes=3, seed=1), saved)
        assert error(model, source, images()) == 0
    assert "could each be" in refusal(small_resnet(), {"model": tensors, "head": nn.Linear(64, 10).state_dict()})


def test_the_projection_of_a_whole_clip_is_the_head():
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 2, "hidden_act": "gelu", "layer_norm_eps": 1e-6}
    vision = sizes | {"hidden_size": 24, "intermediate_size": 96, "image_size": 32, "patch_size": 8}
    text = sizes | {"hidden_size": 16, "intermediate_size": 20, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.CLIPConfig(vision_config=vision, text_config=text, projection_dim=10)
    source, model = randomise(transformers.CLIPModel(config)), small_vit(pre_norm=True)
    load_weights(model, shuffled(source))
    expected = source.visual_projection(source.vision_model(images()).pooler_output)
    assert torch.allclose(model(images()), expected, atol=2e-5)
