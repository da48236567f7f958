import pytest
import torch
from timm.layers import resample_abs_pos_embed
from torch import nn
from weight_models import chain, refusal, small_resnet, small_vit, their_resnet, their_vit
from weight_oracle import error, images, output, randomise, shuffled

from visgraft import load_weights


@pytest.mark.parametrize("build", [small_resnet, their_resnet])
def test_heads(build):
    source = build()
    assert load_weights(small_resnet(classes=3), shuffled(source)).initialised == ("fc.weight", "fc.bias")
    plan = load_weights(small_resnet()[:-1], shuffled(source))
    assert plan.initialised == () and len(plan.unused) == 2

    model = small_resnet(seed=1)
    model.fc = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))
    plan = load_weights(model, shuffled(source))
    assert {name.rpartition(".")[0] for name in plan.initialised} == {"fc.0", "fc.1", "fc.3"}


def test_a_head_under_any_name_beside_the_backbone():
    source, model = their_resnet(), small_resnet()
    load_weights(model, {name.replace("classifier.1", "top"): value for name, value in shuffled(source).items()})
    assert error(model, source, images()) < 2e-5


def test_a_pooler_is_no_head():
    tensors = shuffled(their_vit().vit) | {
        "pooler.dense.weight": torch.ones(24, 24),
        "pooler.dense.bias": torch.ones(24),
    }
    assert load_weights(small_vit(num_classes=24), tensors).initialised == ("head.weight", "head.bias")


def test_keep_classes():
    source, model = their_resnet(), small_resnet(classes=3)
    load_weights(model, shuffled(source), keep_classes=[7, 0, 2])
    assert torch.allclose(output(model, images()), output(source, images())[:, [7, 0, 2]], atol=2e-5)
    assert "has 2 classes and fc has 3" in refusal(model, shuffled(source), keep_classes=[1, 2])
    assert "class 10" in refusal(model, shuffled(source), keep_classes=[1, 2, 10])
    for bad in ([-1, 0, 1], ["cat", "dog", "fox"], [], 3):
        assert "whole numbers" in refusal(model, shuffled(source), keep_classes=bad)
    assert "needs a head" in refusal(model[:-1], shuffled(source), keep_classes=[1])


def test_keep_classes_can_reorder_them_all():
    source, model = small_resnet(), small_resnet(seed=1)
    load_weights(model, shuffled(source), keep_classes=range(9, -1, -1))
    assert torch.equal(model.fc.bias, source.fc.bias.flip(0))


def test_1001_classes():
    source, model = small_resnet(classes=1001), small_resnet(classes=1000, seed=1)
    assert "background" in str(load_weights(model, shuffled(source)))
    assert torch.equal(model.fc.weight, source.fc.weight[1:])
    renamed = {name.replace("running_var", "moving_variance"): value for name, value in shuffled(source).items()}
    assert "first 1000" in str(load_weights(model, renamed))
    assert torch.equal(model.fc.bias, source.fc.bias[:1000])


@pytest.mark.parametrize("build", [small_resnet, their_resnet])
@pytest.mark.parametrize(("channels", "repeats"), [(1, 1), (6, 2)])
def test_input_channels_keep_the_output_for_the_same_picture(build, channels, repeats):
    source, model = build(), small_resnet(channels=channels, seed=1)
    assert f"3 input channels became {channels}" in str(load_weights(model, shuffled(source)))
    picture = images(channels=channels // repeats)
    expected = output(source, picture.expand(-1, 3, -1, -1))
    assert torch.allclose(output(model, picture.repeat(1, repeats, 1, 1)), expected, atol=2e-5)


def test_only_three_channels_adapt():
    assert "conv1" in refusal(small_resnet(), shuffled(small_resnet(channels=4)))


@pytest.mark.parametrize("size", [(48, 48), (16, 16), (32, 72)])
def test_positions_for_another_image_size(size):
    source, model = their_vit(), small_vit(img_size=size)
    grid = [side // 8 for side in size]
    assert f"from 4x4 to {grid[0]}x{grid[1]}" in str(load_weights(model, shuffled(source)))
    assert torch.equal(model.pos_embed, resample_abs_pos_embed(source.vit.embeddings.position_embeddings, grid))


@pytest.mark.parametrize("registers", [0, 3])
@pytest.mark.parametrize("in_table", [True, False])
def test_tokens_whose_positions_only_one_side_has_in_its_table(in_table, registers):
    source = randomise(small_vit(no_embed_class=not in_table, reg_tokens=registers))
    model = small_vit(no_embed_class=in_table, reg_tokens=registers)
    load_weights(model, shuffled(source))
    assert error(model, source, images()) < 2e-5
    larger = small_vit(no_embed_class=in_table, reg_tokens=registers, img_size=(48, 56))
    load_weights(larger, shuffled(source))
    source.set_input_size((48, 56))
    assert error(larger, source, torch.randn(2, 3, 48, 56)) < 2e-5


def test_a_table_with_rows_for_tokens_that_neither_side_has_is_refused():
    tensors = shuffled(small_vit()) | {"pos_embed": torch.randn(1, 19, 24)}
    assert "positions" in refusal(small_vit(), tensors)


def test_linear_layers_as_convolutions():
    source = randomise(chain(stem=nn.Conv2d(3, 6, 31), flat=nn.Flatten(), a=nn.Linear(24, 7), b=nn.Linear(7, 2)))
    model = nn.Sequential(nn.Conv2d(3, 6, 31), nn.Conv2d(6, 7, 2), nn.Conv2d(7, 2, 1), nn.Flatten())
    load_weights(model, shuffled(source))
    assert error(model, source, images()) < 2e-5
