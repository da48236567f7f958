import pytest
import torch
import torch.nn.functional as F

from visgraft.core import products

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _on_amd(monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(products, "_is_slighted", lambda: True)


@pytest.mark.parametrize("has_bias", [True, False])
@pytest.mark.parametrize("is_strided", [True, False])
def test_a_linear_layer_gives_what_torch_gives(has_bias, is_strided):
    torch.manual_seed(0)
    values, weight, bias = torch.randn(3, 200, 200), torch.randn(200, 200), torch.randn(200) if has_bias else None
    if is_strided:
        values, weight = values.mT, weight.T
    with torch.no_grad(), torch.profiler.profile() as profile, products.quick_products(CPU):
        found = F.linear(values, weight, bias)
    assert any("mkldnn" in event.name for event in profile.events())
    torch.testing.assert_close(found, F.linear(values, weight, bias), atol=1e-4, rtol=0)


def test_a_linear_layer_keeps_its_gradient():
    layer = torch.nn.Linear(256, 256)
    with products.quick_products(CPU):
        layer(torch.ones(512, 256)).sum().backward()
    assert (layer.weight.grad == 512).all()


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"scale": 1.0}, {"attn_mask": torch.ones(50, 50, dtype=torch.bool).triu()}]
)
def test_attention_in_bf16_is_close_to_that_in_fp32(options):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 50, 16).unbind()
    with torch.autocast("cpu", torch.bfloat16), products.quick_products(CPU):
        found = F.scaled_dot_product_attention(*inputs, **options)
    assert (found - F.scaled_dot_product_attention(*inputs, **options)).abs().mean() < 0.01
