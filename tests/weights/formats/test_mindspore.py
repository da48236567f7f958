import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from visgraft import WeightsError, read_weights
from visgraft.weights.read import open_checkpoint

FILES = Path(__file__).parents[2] / "fixtures/mindspore/ckpt"


def run_tiny_net(tensors, x):
    weights = {name: tensor.float() for name, tensor in tensors.items()}

    def layer(x, scope, number):
        x = F.conv2d(x, weights[f"{scope}conv{number}.weight"], padding=1)
        parts = ("moving_mean", "moving_variance", "gamma", "beta")
        return F.batch_norm(x, *(weights[f"{scope}bn{number}.{part}"] for part in parts))

    x = layer(x, "", 1).relu()
    for block in ("layer1.0.", "layer1.1."):
        x = (x + layer(layer(x, block, 1).relu(), block, 2)).relu()
    return F.linear(x.mean((2, 3)), weights["classifier.weight"], weights["classifier.bias"])


@pytest.mark.parametrize(
    ("file", "ema", "output"),
    [
        *((f"tiny{kind}.ckpt", False, "output") for kind in ("", "_append", "_crc", "_sliced", "_train_ema")),
        ("tiny.safetensors", False, "output"),
        ("tiny_train_ema.ckpt", True, "output_ema"),
        ("tiny_fp16.ckpt", False, "output_fp16"),
        ("tiny_bf16.ckpt", False, "output_bf16"),
    ],
)
def test_tensors_give_mindspores_own_output(file, ema, output):
    truth = np.load(FILES / "tiny_io.npz")
    checkpoint = open_checkpoint(FILES / file, ema=ema)
    assert (checkpoint.format, checkpoint.order.is_whole) == ("mindspore", False)
    np.testing.assert_allclose(run_tiny_net(checkpoint.tensors, torch.tensor(truth["input"])), truth[output], atol=1e-5)


def test_every_type_and_scalars():
    tensors = read_weights(FILES / "dtypes.ckpt")
    for name, shape, kind, _ in json.loads((FILES / "entries.json").read_text())["dtypes.ckpt"]:
        assert (list(tensors[name].shape), tensors[name].dtype) == (shape, getattr(torch, kind.lower()))
    assert tensors["uint64"].tolist() == tensors["float16"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert tensors["scalar"].item() == 2.5


def test_the_trainers_entries_are_set_aside():
    checkpoint = open_checkpoint(FILES / "tiny_train_ema.ckpt")
    assert set(checkpoint.tensors) == set(read_weights(FILES / "tiny.ckpt"))
    assert {"moments.conv1.weight", "global_step", "ema"} <= set(checkpoint.set_aside)


def test_a_flipped_bit_fails_the_crc(tmp_path):
    content = bytearray((FILES / "tiny_crc.ckpt").read_bytes())
    content[500] ^= 1
    (tmp_path / "bad.ckpt").write_bytes(content)
    with pytest.raises(WeightsError, match=r"bad\.ckpt.*CRC"):
        read_weights(tmp_path / "bad.ckpt")


def test_a_missing_slice_is_refused(tmp_path):
    content = (FILES / "tiny_sliced.ckpt").read_bytes()
    second_slice = content.index(b"layer1.0.conv1.weight", content.index(b"layer1.0.conv1.weight") + 1)
    (tmp_path / "bad.ckpt").write_bytes(content[: second_slice - 5])
    with pytest.raises(WeightsError, match="has 1024 bytes"):
        read_weights(tmp_path / "bad.ckpt")
