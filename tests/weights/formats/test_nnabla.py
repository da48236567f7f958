import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from visgraft import WeightsError, read_weights
from visgraft.weights.read import open_checkpoint

FILES = Path(__file__).parents[2] / "fixtures/nnabla"


@pytest.mark.parametrize("file", ["tiny.h5", "tiny.protobuf", "tiny.nnp", "tiny_pb.nnp"])
def test_tensors_give_nnablas_own_output_and_order(file):
    checkpoint = open_checkpoint(FILES / file)
    weights, truth = checkpoint.tensors, np.load(FILES / "io.npz")
    assert (checkpoint.format, checkpoint.order.is_whole) == ("nnabla", True)
    scopes = list(dict.fromkeys(name.split("/")[0] for name in weights))
    assert scopes == ["stem", "block2", "block10", "dw", "fc1", "fc2", "head"]

    x = torch.tensor(truth["x"])
    for scope, stride in (("stem", 1), ("block2", 2), ("block10", 2)):
        x = F.conv2d(x, weights[f"{scope}/conv/W"], weights.get(f"{scope}/conv/b"), stride, 1)
        x = F.batch_norm(x, *(weights[f"{scope}/bn/{part}"].flatten() for part in ("mean", "var", "gamma", "beta")))
        x = x.relu()
    x = F.conv2d(x, weights["dw/depthwise_conv/W"][:, None], weights["dw/depthwise_conv/b"], 1, 1, groups=8).flatten(1)
    for scope in ("fc1", "fc2", "head"):
        x = (x if scope == "fc1" else x.relu()) @ weights[f"{scope}/affine/W"] + weights[f"{scope}/affine/b"]
    np.testing.assert_allclose(x, truth["y"], atol=1e-5)


def test_another_frameworks_h5_is_refused(tmp_path):
    with h5py.File(tmp_path / "keras.h5", "w") as file:
        file["dense/kernel:0"] = np.ones((4, 4))
    with pytest.raises(WeightsError, match="Keras or NNabla did not write"):
        read_weights(tmp_path / "keras.h5")


def test_data_in_another_file_is_not_read(tmp_path):
    (tmp_path / "other").write_bytes(bytes(16))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("W", (4,), "f4", external=[(str(tmp_path / "other"), 0, 16)]).attrs["index"] = 0
    with pytest.raises(WeightsError, match="other files"):
        read_weights(tmp_path / "a.h5")


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("W", (2**20, 2**20), "f4", chunks=(64, 64)).attrs["index"] = 0
    with pytest.raises(WeightsError, match="limit is 32 GiB"):
        read_weights(tmp_path / "a.h5")


def test_without_h5py_the_error_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(WeightsError, match=r"visgraft\[hdf5\]"):
        read_weights(FILES / "tiny.h5")
