import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from torch import nn
from weights.formats.foreign_models import ChannelsLast, KerasAttention, images_of, keras_convnet

from visgraft import WeightsError, load_weights, read_weights
from visgraft.models.published import published_preprocessing
from visgraft.weights.network import CannotRun
from visgraft.weights.read import open_checkpoint

FILES = Path(__file__).parents[2] / "fixtures/keras"
WHOLE = [f"{version}.{suffix}" for version in "23" for suffix in ("h5", "keras")]
CONVNETS = [*(f"convnet{end}" for end in WHOLE), "weights2.h5", "weights2.weights.h5", "weights3.weights.h5"]
HALF = (0.5, 0.5, 0.5)


def truth_of(file):
    name = file.partition(".")[0]
    truth = np.load(FILES / f"truth{name[-1]}.npz")
    return truth["pixels"], torch.tensor(truth[name[:-1]])


def edited(tmp_path, edit):
    """convnet2.h5 with other layers in its config."""
    with h5py.File(shutil.copy(FILES / "convnet2.h5", tmp_path), "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit({layer["name"]: layer for layer in config["config"]["layers"]})
        file.attrs["model_config"] = json.dumps(config)
    return open_checkpoint(tmp_path / "convnet2.h5")


@pytest.mark.parametrize("file", CONVNETS)
def test_a_load_gives_keras_own_output(file):
    pixels, expected = truth_of(file)
    plan = load_weights(model := keras_convnet(), FILES / file)
    torch.testing.assert_close(model(images_of(pixels)).softmax(1), expected)
    assert not plan.unused and not plan.initialised
    assert (plan.status == "verified") == file.startswith("convnet")


@pytest.mark.parametrize("file", ["convnet3.keras", "weights2.h5"])
def test_a_model_that_flattens_as_keras_does_keeps_the_columns(file):
    pixels, expected = truth_of(file)
    load_weights(model := keras_convnet(nn.Sequential(ChannelsLast(), nn.Flatten())), FILES / file)
    torch.testing.assert_close(model(images_of(pixels)).softmax(1), expected)


def test_a_convolution_over_the_whole_map_takes_a_dense_layer():
    first, second, pixels = torch.randn(1, 1, 3, 6), torch.randn(3 * 2 * 6, 7), torch.randn(4, 3, 2, 3)
    model = nn.Sequential(nn.Conv2d(3, 6, 1, bias=False), nn.Conv2d(6, 7, (3, 2), bias=False), nn.Flatten())
    load_weights(model, {"conv2d/kernel:0": first, "dense/kernel:0": second})
    expected = (pixels @ first[0, 0]).flatten(1) @ second
    torch.testing.assert_close(model(pixels.permute(0, 3, 1, 2)), expected, atol=1e-4, rtol=0)


def test_a_norm_between_the_map_and_the_dense_layer_is_reordered_too():
    kernel, dense, (scale, centre) = torch.randn(1, 1, 3, 2), torch.randn(32 * 32 * 2, 7), torch.randn(2, 32 * 32 * 2)
    layers = nn.Conv2d(3, 2, 1, bias=False), nn.Flatten(), nn.LayerNorm(len(dense)), nn.Linear(*dense.shape, bias=False)
    tensors = {"conv2d/kernel": kernel, "norm/gamma": scale, "norm/beta": centre, "dense/kernel": dense}
    load_weights(model := nn.Sequential(*layers), tensors)
    pixels = torch.randn(4, 32, 32, 3)
    expected = torch.layer_norm((pixels @ kernel[0, 0]).flatten(1), scale.shape, scale, centre) @ dense
    torch.testing.assert_close(model(pixels.permute(0, 3, 1, 2)), expected, atol=1e-3, rtol=0)


class InHalves(nn.Module):
    def forward(self, x):
        return torch.cat([half.flatten(1) for half in x.chunk(2, 1)], 1)


class Regrouped(nn.Module):
    def forward(self, x):
        return x.flatten(2).transpose(1, 2).unflatten(1, (3, 2)).flatten(1)


class Broken(nn.Module):
    def forward(self, x):
        raise NotImplementedError


@pytest.mark.parametrize("flatten", [InHalves(), Regrouped(), Broken()], ids=["joined", "regrouped", "cannot-run"])
def test_a_flattening_that_cannot_be_told_is_refused(flatten):
    model = keras_convnet(flatten)
    rename = {"dense_1": "12", "dense_2": "14"}
    with pytest.raises(WeightsError, match="channels last"):
        load_weights(model, FILES / "weights2.h5", rename=rename)


@pytest.mark.parametrize("file", [f"attention{end}" for end in WHOLE])
def test_attention_gives_keras_own_output(file):
    pixels, expected = truth_of(file)
    load_weights(model := KerasAttention().eval(), FILES / file)
    torch.testing.assert_close(model(images_of(pixels, HALF, HALF)), expected)


@pytest.mark.parametrize("file", ["zoo2.h5", "zoo3.keras", "attention3.keras"])
def test_the_network_gives_keras_own_output(file):
    pixels, expected = truth_of(file)
    checkpoint = open_checkpoint(FILES / file)
    assert (checkpoint.network.size, checkpoint.network.normalisation) == ((12, 12), (HALF, HALF))
    torch.testing.assert_close(checkpoint.network.run(checkpoint.tensors, images_of(pixels, HALF, HALF)), expected)


def test_the_layers_in_front_become_the_preprocessing():
    checkpoint = open_checkpoint(FILES / "convnet3.keras")
    assert published_preprocessing(None, checkpoint) == {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.4)}
    assert checkpoint.set_aside == ("optimizer",)


def test_a_layer_with_code_of_its_own_is_not_run(tmp_path):
    checkpoint = edited(tmp_path, lambda layers: layers["re_lu"].update(class_name="Lambda"))
    with pytest.raises(CannotRun, match="it has a Lambda layer"):
        checkpoint.network.run(checkpoint.tensors, torch.ones(1, 3, 12, 12))
    pixels, expected = truth_of("convnet2.h5")
    model = keras_convnet()
    assert load_weights(model, checkpoint).status != "verified"
    torch.testing.assert_close(model(images_of(pixels)).softmax(1), expected)


@pytest.mark.parametrize(
    ("layer", "change", "cause"),
    [
        ("re_lu", {"class_name": "UpSampling2D", "config": {"size": [9999, 9999]}}, "too large"),
        ("re_lu", {"class_name": "ZeroPadding2D", "config": {"padding": [[0, 10**9]] * 2}}, "too large"),
        ("conv2d", {"inbound_nodes": [[["dense", 0, 0, {}]]]}, "joined in a way"),
        ("conv2d", {"inbound_nodes": [[]]}, "joined in a way"),
    ],
)
def test_a_config_past_the_limits_is_not_run(tmp_path, layer, change, cause):
    checkpoint = edited(tmp_path, lambda layers: layers[layer].update(change))
    with pytest.raises(CannotRun, match=cause):
        checkpoint.network.run(checkpoint.tensors, torch.ones(1, 3, 12, 12))


def test_an_unpacked_archive_needs_its_config_to_tell_scale_from_centre(tmp_path):
    shutil.unpack_archive(FILES / "convnet3.keras", tmp_path, "zip")
    assert load_weights(keras_convnet(), tmp_path).status == "verified"
    (tmp_path / "config.json").unlink()
    with pytest.raises(WeightsError, match=r"batch_normalization has a scale or a centre.*\.keras"):
        read_weights(tmp_path / "model.weights.h5")


def test_a_renamed_kernel_is_still_transposed():
    kernel = torch.randn(4, 4)
    load_weights(model := nn.Linear(4, 4, bias=False), {"dense/kernel": kernel}, rename={"dense.kernel": "weight"})
    assert torch.equal(model.weight, kernel.T)


def test_a_dense_layer_that_makes_a_map_is_refused():
    layers = nn.Conv2d(3, 5, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 24), nn.Unflatten(1, (6, 2, 2))
    kernels = {"conv2d": torch.ones(1, 1, 3, 5), "dense": torch.ones(5, 24), "conv2d_1": torch.ones(3, 3, 6, 2)}
    tensors = {f"{name}/kernel": kernel for name, kernel in kernels.items()}
    tensors |= {f"{name}/bias": torch.ones(kernel.shape[-1]) for name, kernel in kernels.items()}
    with pytest.raises(WeightsError, match="channels last"):
        load_weights(nn.Sequential(*layers, nn.Conv2d(6, 2, 3, padding=1)), tensors)


def test_older_spellings_of_names(tmp_path):
    stored = {
        "block1_conv1/block1_conv1_W_1:0": "block1_conv1/kernel",
        "bn_conv1/bn_conv1_running_std:0": "bn_conv1/moving_variance",
        "conv1/conv/conv1/conv/kernel:0": "conv1/conv/kernel",
        "dense/dense_7/bias:0": "dense/bias",
    }
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.attrs["layer_names"] = [b"dense"]
        file.update({path: np.full(2, number, "f4") for number, path in enumerate(stored)})
    assert {name: tensor[0] for name, tensor in read_weights(tmp_path / "a.h5").items()} == {
        name: number for number, name in enumerate(stored.values())
    }


def test_a_link_to_another_file_is_not_followed(tmp_path):
    with h5py.File(shutil.copy(FILES / "weights2.h5", tmp_path), "r+") as file:
        file["extra"] = h5py.ExternalLink(FILES / "attention2.h5", "/model_weights")
    assert read_weights(tmp_path / "weights2.h5").keys() == read_weights(FILES / "weights2.h5").keys()


def test_without_h5py_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(WeightsError, match=r"visgraft\[hdf5\]"):
        read_weights(FILES / "convnet3.keras")
