import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from visgraft import WeightsError, read_weights
from visgraft.weights.read import open_checkpoint


def net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


MODEL, AVERAGE = net(), net()
PLAIN, EMA = MODEL.state_dict(), AVERAGE.state_dict()
OPTIMISER = {"state": {0: {"exp_avg": torch.ones(4, 3, 3, 3), "step": torch.tensor(3.0)}}, "param_groups": [{"lr": 1}]}


def saved(tmp_path, content):
    torch.save(content, tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt"


@pytest.mark.parametrize(
    "content",
    [
        {"model": PLAIN, "optimizer": OPTIMISER, "args": argparse.Namespace(lr=1e-4, out=Path("runs")), "epoch": 3},
        {"state_dict": PLAIN, "optimizer_states": [OPTIMISER], "callbacks": {"best": {"score": torch.tensor(0.9)}}},
        {"model_state_dict": PLAIN, "loss": torch.tensor(0.1), "best": np.float64(0.9), "rng": np.random.get_state()},
        {"my_classifier": PLAIN, "opt": OPTIMISER, "accuracy": torch.tensor(0.5), "rng_state": torch.get_rng_state()},
        {"checkpoint": {"net": PLAIN}, "epoch": 1},
        {**PLAIN, "epoch": 3},
        {"params_ema": PLAIN},
    ],
    ids=["detr", "lightning", "numpy", "own-key", "nested", "flat", "only-ema"],
)
def test_the_weights_are_found(tmp_path, content):
    torch.testing.assert_close(read_weights(saved(tmp_path, content)), PLAIN)


@pytest.mark.parametrize(
    ("content", "prefix"),
    [
        ({"state_dict": PLAIN, "state_dict_ema": EMA, "optimizer": OPTIMISER}, ""),
        ({"model": PLAIN, "model_ema": AveragedModel(AVERAGE).state_dict()}, ""),
        ({"model": PLAIN, "ema": {"module": EMA, "updates": 9}}, ""),
        ({"state_dict": prefixed("net.", PLAIN) | prefixed("model_ema.module.", EMA)}, "net."),
        (PLAIN | prefixed("ema.", EMA), ""),
    ],
    ids=["timm", "torchvision", "nested", "lightning", "flat"],
)
def test_ema_chooses_between_the_two(tmp_path, content, prefix):
    path = saved(tmp_path, content)
    torch.testing.assert_close(read_weights(path), prefixed(prefix, PLAIN))
    torch.testing.assert_close(read_weights(path, ema=True), EMA)


def test_a_layer_called_ema_is_a_layer():
    tensors = PLAIN | prefixed("ema.", nn.Conv2d(4, 4, 1).state_dict())
    assert read_weights(tensors).keys() == tensors.keys()
    with pytest.raises(WeightsError, match="no averaged"):
        read_weights(tensors, ema=True)


def test_two_averages_are_not_chosen_between():
    with pytest.raises(WeightsError, match="ema_fast, ema_slow"):
        read_weights({"model": PLAIN, "ema_fast": EMA, "ema_slow": EMA}, ema=True)


def test_two_models_keep_their_keys():
    checkpoint = open_checkpoint({"teacher": PLAIN, "student": EMA, "optimizer": OPTIMISER})
    torch.testing.assert_close(checkpoint.tensors, prefixed("teacher.", PLAIN) | prefixed("student.", EMA))
    assert checkpoint.set_aside == ("optimizer",)


def test_names_that_collide_are_refused():
    with pytest.raises(WeightsError, match=r"both named 'a\.w'"):
        read_weights({"a.w": torch.ones(2), "a": {"w": torch.zeros(2)}})


def test_a_mapping_that_holds_itself_is_refused():
    content = {}
    content["model"] = content
    with pytest.raises(WeightsError, match="deeper than 32"):
        read_weights(content)
