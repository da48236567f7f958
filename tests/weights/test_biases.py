"""Biases that only one side has."""

import pytest
import timm
import torch
from torch import nn
from weight_models import chain, refusal, small_resnet, small_vit, their_vit
from weight_oracle import error, images, randomise, shuffled

from visgraft import load_weights


def with_zeros(model, *ends):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter *= not name.endswith(ends)
    return model


def test_zero_biases_need_no_place_and_others_do():
    model = small_vit(qkv_bias=False)
    assert "not zero" in refusal(model, shuffled(their_vit()))
    source = with_zeros(their_vit(), "q_proj.bias", "v_proj.bias")
    assert "key biases are left out" in str(load_weights(model, shuffled(source)))
    assert error(model, source, images()) < 2e-5


def test_biases_that_no_block_of_the_file_has_become_zeros_and_a_lost_one_does_not():
    source, model = randomise(small_vit(qkv_bias=False, proj_bias=False)), randomise(small_vit(), seed=1)
    load_weights(model, shuffled(source))
    assert error(model, source, images()) < 2e-5
    for whole, lost in ((small_vit(), "blocks.1.attn.qkv.bias"), (their_vit(), "vit.layers.1.attention.v_proj.bias")):
        tensors = shuffled(whole)
        del tensors[lost]
        assert "nothing for blocks.1.attn.qkv.bias" in refusal(model, tensors)


def eva(**options):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2, "qkv_fused": True}
    return randomise(timm.models.eva.Eva(**settings | options))


@pytest.mark.parametrize("rotary", [False, True])
def test_a_key_bias_is_dropped_only_under_a_plain_softmax(rotary):
    source, model = eva(use_rot_pos_emb=rotary), eva(use_rot_pos_emb=rotary)
    tensors = shuffled(source)
    for index, block in enumerate(source.blocks):
        block.attn.k_bias.normal_()
        parts = (
            tensors.pop(f"blocks.{index}.attn.q_bias"),
            block.attn.k_bias,
            tensors.pop(f"blocks.{index}.attn.v_bias"),
        )
        tensors[f"blocks.{index}.attn.qkv.bias"] = torch.cat(parts)
    assert (error(model, source, images()) > 1e-3) == rotary
    if rotary:
        assert "key bias" in refusal(model, tensors)
    else:
        load_weights(randomise(model, seed=1), tensors)
        assert error(model, source, images()) < 2e-5


def test_the_biases_of_convolutions_go_into_the_norms_after_them_and_back():
    source, model = small_resnet(), small_resnet(seed=1)
    for layer in source.modules():
        if isinstance(layer, nn.Conv2d):
            layer.bias = nn.Parameter(torch.randn(layer.out_channels) / 4)
    load_weights(model, shuffled(source))
    assert error(model, source, images()) < 2e-5
    load_weights(source, shuffled(other := small_resnet(seed=2)))
    assert error(source, other, images()) < 2e-5


class Tapped(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.conv, self.norm, self.last = nn.Conv2d(3, 4, 3, bias=bias), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)

    def forward(self, x):
        return self.last(self.norm(x := self.conv(x)) + x)


def activated(bias):
    return chain(conv=nn.Conv2d(3, 4, 3, bias=bias), act=nn.ReLU(), norm=nn.BatchNorm2d(4), last=nn.Conv2d(4, 2, 1))


@pytest.mark.parametrize("build", [Tapped, activated])
def test_a_bias_that_reaches_more_than_a_norm_is_refused(build):
    assert "conv.bias, which is not zero" in refusal(build(False), shuffled(randomise(build(True))))
