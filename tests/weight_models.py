"""Small models that the tests of loading share."""

from collections import OrderedDict

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision.models.resnet import BasicBlock
from weight_oracle import images, randomise

import visgraft


def chain(**layers):
    return nn.Sequential(OrderedDict(layers))


def small_resnet(depths=(1, 2, 1, 1), classes=10, channels=3, seed=0):
    """torchvision's names, at an eighth of the width."""
    model = chain(conv1=nn.Conv2d(channels, 8, 3, 1, 1, bias=False), bn1=nn.BatchNorm2d(8), relu=nn.ReLU())
    model.maxpool, width = nn.MaxPool2d(3, 2, 1), 8
    for stage, depth in enumerate(depths):
        wider = 8 << stage
        shortcut = nn.Sequential(nn.Conv2d(width, wider, 1, 2, bias=False), nn.BatchNorm2d(wider)) if stage else None
        first = BasicBlock(width, wider, 2 if stage else 1, shortcut)
        model.add_module(
            f"layer{stage + 1}", nn.Sequential(first, *(BasicBlock(wider, wider) for _ in range(1, depth)))
        )
        width = wider
    model.pool, model.flatten, model.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes)
    return randomise(model, images(channels=channels), seed)


def their_resnet(depths=(1, 2, 1, 1), classes=10):
    """The same network as transformers names it, but for its 7x7 stem."""
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 32, 64], depths=list(depths), layer_type="basic", num_labels=classes
    )
    model = transformers.ResNetForImageClassification(config)
    model.resnet.embedder.embedder.convolution = nn.Conv2d(3, 8, 3, 1, 1, bias=False)
    return randomise(model, images(), seed=5)


def small_vit(**options):
    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 3, "num_heads": 2, "num_classes": 10}
    return timm.create_model("vit_tiny_patch16_224", **settings | options).eval()


def their_vit(depth=3):
    config = transformers.ViTConfig(
        image_size=32,
        patch_size=8,
        hidden_size=24,
        intermediate_size=96,
        num_hidden_layers=depth,
        num_attention_heads=2,
        num_labels=10,
        layer_norm_eps=1e-6,
    )
    return randomise(transformers.ViTForImageClassification(config))


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def refusal(model, source, **options):
    """The message with which a load is refused, having checked that the model is as it was."""
    before = {name: (tensor.data_ptr(), tensor.clone()) for name, tensor in model.state_dict().items()}
    with pytest.raises(visgraft.WeightsError) as caught:
        visgraft.load_weights(model, source, **options)
    for name, tensor in model.state_dict().items():
        assert tensor.data_ptr() == before[name][0] and torch.equal(tensor, before[name][1]), name
    return str(caught.value)
