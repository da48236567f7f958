import pytest
import timm
import torch
from torch import nn

from visgraft.models.saliency import saliency

MODELS = {
    "maps": lambda: timm.create_model("test_resnet", num_classes=1, zero_init_last=False),
    "tokens": lambda: timm.create_model("test_vit", num_classes=1, img_size=(128, 256), global_pool="avg"),
    "channels last": lambda: timm.create_model(
        "swin_tiny_patch4_window7_224", num_classes=1, img_size=(128, 256), embed_dim=8, depths=(1, 1, 1),
        num_heads=(1, 1, 1), window_size=4,
    ),
    "no stages": lambda: nn.Sequential(nn.Conv2d(3, 1, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
}  # fmt: skip


@pytest.mark.parametrize("kind", MODELS)
def test_the_heat_lies_on_the_only_thing_in_a_wide_image(kind):
    torch.manual_seed(0)
    model, images = MODELS[kind]().eval().requires_grad_(False), torch.zeros(2, 3, 128, 256)
    images[0, :, 80:112, 192:224] = images[1, :, 16:48, 32:64] = 5 * torch.randn(3, 32, 32)
    with torch.no_grad():
        heat = saliency(model, images, lambda given: model(given)[:, 0], both_ways=True)
    assert heat.shape == (2, 128, 256) and heat.min() == 0 and heat.max() == 1
    peaks = torch.tensor([divmod(int(each.argmax()), 256) for each in heat])
    assert (peaks - torch.tensor([[96, 208], [32, 48]])).abs().max() <= 34


def test_only_what_speaks_for_the_answer_is_shown():
    images = torch.zeros(1, 1, 28, 28)
    images[..., 2:6, 2:6], images[..., 20:24, 20:24] = 1, -1
    heat = saliency(nn.Identity(), images, lambda given: given.sum(dim=(1, 2, 3)), both_ways=False)[0]
    assert heat[4, 4] == 1 and heat[22, 22] == 0
