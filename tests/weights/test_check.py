import pytest
import torch
from torch import nn
from weight_models import refusal, small_resnet, small_vit, their_resnet, their_vit
from weight_oracle import error, images, output, shuffled

from visgraft import load_weights


def test_a_check_that_passes_verifies_and_leaves_the_modes_alone():
    source = their_resnet()
    expected = output(source, images())
    for check in [(images(), expected), (images().numpy(), expected.numpy()), ((images(),), source)]:
        model = small_resnet().train()
        model.bn1.eval()
        plan = load_weights(model, shuffled(source), check=check)
        assert plan.status == "verified" and model.training and not model.bn1.training
        assert error(model, source, images()) < 2e-5
    assert load_weights(model, shuffled(source), plan=plan).status == "inferred"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda model: setattr(model.layer2[1].bn1, "eps", 1e-2), "diverges is layer2.1.bn1 (resnet.encoder.stages.1."),
        (lambda model: setattr(model.conv1, "stride", (2, 2)), "diverges is conv1 "),
        (lambda model: setattr(model, "maxpool", nn.MaxPool2d(3, 2, ceil_mode=True)), "input differs already"),
    ],
)
def test_what_shapes_cannot_show(change, named):
    source, model = their_resnet(), small_resnet()
    change(model)
    assert "off by" in refusal(model, shuffled(source), check=(images(), output(source, images())))
    assert named in refusal(model, shuffled(source), check=(images(), source))
    assert not any(module._forward_hooks for module in (*model.modules(), *source.modules()))


def test_another_head_count():
    source = their_vit()
    assert "diverges is blocks.0.attn.proj" in refusal(
        small_vit(num_heads=3), shuffled(source), check=(images(), source)
    )


def test_tolerance_is_a_share_of_the_largest_value():
    source = small_resnet()
    check = (images(), output(source, images()) * 1.01)
    assert "off by" in refusal(small_resnet(seed=1), shuffled(source), check=check)
    assert load_weights(small_resnet(seed=1), shuffled(source), check=check, tolerance=0.02).status == "verified"


def test_a_check_that_cannot_run_changes_nothing():
    tensors, model = shuffled(small_resnet()), small_resnet(seed=1)
    assert "fails on the inputs" in refusal(model, tensors, check=(torch.ones(3), torch.ones(2, 10)))
    assert "should be (10,)" in refusal(model, tensors, check=(images(), torch.ones(10)))
    assert "off by nan" in refusal(model, tensors, check=(images(), torch.full((2, 10), torch.nan)))
    assert "no numbers" in refusal(model, tensors, check=(images(), None))
    assert "not a pair" in refusal(model, tensors, check=images())
    assert "the model itself" in refusal(model, tensors, check=(images(), model))
