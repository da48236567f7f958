import pytest
import torch

from visgraft.models.providers import construct
from visgraft.models.undrawn import Undrawn


@pytest.mark.parametrize("name", ["test_vit", "test_resnet", "swin_tiny_patch4_window7_224"])
def test_an_undrawn_model_is_the_same_once_it_has_its_weights(name):
    options = {"num_classes": 3, "image_size": [32, 32]} | ({"embed_dim": 12} if "swin" in name else {})
    drawn = construct(name, options).eval()
    with Undrawn():
        undrawn = construct(name, options).eval()
    assert not undrawn.get_classifier().weight.any() and drawn.get_classifier().weight.any()
    undrawn.load_state_dict(drawn.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(undrawn(images), drawn(images))
