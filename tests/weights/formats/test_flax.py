import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn
from weights.formats.foreign_models import flax_convnet

from visgraft import WeightsError, load_weights, read_weights

FILES = Path(__file__).parents[2] / "fixtures/flax"
TRUTH = {name: torch.tensor(array) for name, array in np.load(FILES / "truth.npz").items()}
IMAGES = TRUTH["images"].permute(0, 3, 1, 2)


@pytest.mark.parametrize("source", ["convnet.npz", "convnet_training.msgpack", "mapping"])
def test_a_convnet_gives_flax_own_output(source):
    model = flax_convnet()
    plan = load_weights(model, dict(np.load(FILES / "convnet.npz")) if source == "mapping" else FILES / source)
    torch.testing.assert_close(model(IMAGES), TRUTH["convnet"])
    assert not plan.unused and not plan.initialised


@pytest.mark.parametrize("file", ["vit.npz", "vit_training.npz", "vit_bfloat16.msgpack"])
def test_a_vit_gives_flax_own_output(file):
    sizes = {"img_size": 12, "patch_size": 4, "embed_dim": 8, "depth": 2, "num_heads": 2, "num_classes": 5}
    plan = load_weights(model := timm.create_model("vit_tiny_patch16_224", **sizes).eval(), FILES / file)
    torch.testing.assert_close(model(IMAGES), TRUTH["vit"])
    assert not plan.unused and not plan.initialised


def test_a_saved_plan_replays_the_layouts(tmp_path):
    load_weights(flax_convnet(), FILES / "convnet.npz").save(tmp_path / "plan.json")
    load_weights(model := flax_convnet(), FILES / "convnet.npz", plan=tmp_path / "plan.json")
    torch.testing.assert_close(model(IMAGES), TRUTH["convnet"])


def test_a_square_transposed_kernel_is_refused_until_it_is_laid_out():
    kernel = torch.randn(2, 2, 4, 4)
    model, source = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, bias=False)), {"ConvTranspose_0/kernel": kernel}
    with pytest.raises(WeightsError, match=r"transpose_kernel.*\n.*ConvTranspose_0\.weight"):
        load_weights(model, source)
    load_weights(model, source, transform=lambda _: {"ConvTranspose_0.weight": kernel.permute(3, 2, 0, 1)})
    assert torch.equal(model[0].weight, kernel.permute(3, 2, 0, 1))


def test_without_msgpack_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "msgpack", None)
    with pytest.raises(WeightsError, match=r"visgraft\[flax\]"):
        read_weights(FILES / "vit_bfloat16.msgpack")
