import copy

import pytest
import torch
import torchvision

from visgraft import VisgraftError, build_model


@pytest.mark.parametrize(
    ("name", "options", "channels", "strides"),
    [
        ("resnet10t", {}, [64, 64, 128, 256, 512], [2, 4, 8, 16, 32]),
        ("mobilenetv3_small_050", {}, [16, 8, 16, 24, 288], [2, 4, 8, 16, 32]),
        ("convnext_atto", {}, [40, 80, 160, 320], [4, 8, 16, 32]),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 24, "depths": [1] * 4}, [24, 48, 96, 192], [4, 8, 16, 32]),
        ("vit_tiny_patch16_224", {"depth": 3}, [192] * 3, [16] * 3),
        ("torchvision.models:mobilenet_v3_small", {}, [16, 16, 24, 48, 576], [2, 4, 8, 16, 32]),
        ("torchvision.models:shufflenet_v2_x0_5", {}, [24, 24, 48, 96, 1024], [2, 4, 8, 16, 32]),
        ("torchvision.models:swin_t", {}, [96, 192, 384, 768], [4, 8, 16, 32]),
        ("transformers/resnet", {"depths": [1] * 4}, [64, 256, 512, 1024, 2048], [4, 4, 8, 16, 32]),
        ("transformers/vit", {"num_hidden_layers": 1, "hidden_size": 48}, [48, 48], [16, 16]),
    ],
)
def test_maps_are_nchw_with_the_stated_channels_and_strides(name, options, channels, strides):
    model = build_model(name, False, features_only=True, image_size=64, options=options)
    assert (model.channels, model.strides) == (channels, strides)
    assert (model.feature_info.channels(), model.feature_info.reduction()) == (channels, strides)
    shapes = [tuple(each.shape) for each in copy.deepcopy(model)(torch.rand(2, 3, 64, 64))]
    assert shapes == [(2, count, 64 // stride, 64 // stride) for count, stride in zip(channels, strides, strict=True)]


@pytest.mark.parametrize("name", ["resnet18", "torchvision.models:resnet18"])
def test_chosen_maps_equal_the_classifiers_own(name):
    full, images = torchvision.models.resnet18().eval(), torch.rand(1, 3, 64, 96)
    first = full.layer1(full.maxpool(full.relu(full.bn1(full.conv1(images)))))
    model = build_model(name, full.state_dict(), features_only=True, out_indices=(-2, 1)).eval()
    torch.testing.assert_close(model(images), [full.layer3(full.layer2(first)), first])
    assert model.strides == [16, 4]
    assert not any("layer4" in key for key in model.state_dict())


def test_a_convolutional_head_is_not_a_feature_map():
    assert build_model("torchvision.models:squeezenet1_1", False, features_only=True).channels == [64, 128, 256, 512]


@pytest.mark.parametrize("name", ["resnet10t", "torchvision.models:squeezenet1_1"])
@pytest.mark.parametrize("indices", [(7,), (), (1, 1)])
def test_wrong_indices(name, indices):
    with pytest.raises(VisgraftError, match="from 0 to"):
        build_model(name, False, features_only=True, out_indices=indices)
