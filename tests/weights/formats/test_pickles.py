import argparse
import os
import pickle
import pickletools
import sys
import zipfile
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
from timm.layers import PatchEmbed
from torch import nn

from visgraft import WeightsError, load_weights, read_weights
from visgraft.weights.read import open_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

WRITERS = {
    "zip": torch.save,
    "zip-protocol-5": lambda content, path: torch.save(content, path, pickle_protocol=5),
    "unzipped": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    **{f"pickle-{n}": lambda content, path, n=n: path.write_bytes(pickle.dumps(content, n)) for n in (2, 4, 5)},
}
each_writer = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


class Net(nn.Module):
    """Defined in another order than it runs, with a child called `model` and tensors that no state dict has."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 2)
        self.model = nn.ModuleList([nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Conv2d(3, 4, 1, bias=False)])
        self.gain = nn.Parameter(torch.rand(1))
        self.offset = torch.ones(1)

    def forward(self, x):
        x = self.model[1](self.model[0](self.model[2](x)) * self.gain)
        return self.head(x.mean((2, 3))) + self.offset


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class Learner:
    def __init__(self, model):
        self.model, self.callback = model, argparse.Namespace(learner=self, best=torch.ones(3))


class Subclass(torch.Tensor):
    pass


@each_writer
def test_every_kind_of_tensor_is_as_it_was_saved(tmp_path, write):
    base = torch.randn(4, 6)
    tensors = {
        str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.int8, torch.bool)
    }
    tensors |= {"view": base[1:, ::2].T, "empty": base[:0], "scalar": torch.tensor(7), "spread": base[0].expand(3, 6)}
    tensors |= {"parameter": nn.Parameter(base), "conjugate": torch.randn(3, dtype=torch.cfloat).conj()}
    arrays = {"fortran": np.asfortranarray(base), "swapped": base.numpy().astype(">f8"), "none": np.ones((0, 2))}
    write(tensors | arrays | {"subclass": base.as_subclass(Subclass), "text": np.array(["a"])}, tmp_path / "a")
    expected = tensors | {
        "fortran": base,
        "swapped": base.double(),
        "none": torch.ones(0, 2).double(),
        "subclass": base,
    }
    torch.testing.assert_close(read_weights(tmp_path / "a"), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_quantised_and_small_floats(tmp_path):
    base = torch.randn(4, 6)
    tensors = {
        "sparse": base.relu().to_sparse(),
        "whole": torch.quantize_per_tensor(base, 0.1, 3, torch.quint8),
        "by_row": torch.quantize_per_channel(base, torch.rand(4) + 0.01, torch.arange(4), 0, torch.qint8),
        "small": base.to(torch.float8_e4m3fn),
    }
    torch.save(tensors, tmp_path / "a")
    torch.testing.assert_close(read_weights(tmp_path / "a"), tensors, rtol=0, atol=0)


@each_writer
def test_nothing_that_a_pickle_asks_for_is_called(tmp_path, write):
    tensors = Net().state_dict()
    write({"model": tensors, "extra": MakesAFolder(tmp_path / "ran"), "kinds": {int, print}}, tmp_path / "a")
    torch.testing.assert_close(read_weights(tmp_path / "a"), tensors)
    assert not (tmp_path / "ran").exists()


def test_nothing_that_a_pickle_names_is_imported(tmp_path):
    content = pickle.dumps({"w": np.ones(2), "config": argparse.Namespace(a=1)}, 2)
    (tmp_path / "a").write_bytes(content.replace(b"argparse\n", b"this\n"))
    assert list(read_weights(tmp_path / "a")) == ["w"]
    assert "this" not in sys.modules


@each_writer
@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: {"model": None, "ema": model, "train_args": {"lr": 1}},
        lambda model: {"model": defaultdict(list, model.state_dict())},
        Learner,
    ],
    ids=["module", "ultralytics", "other-mapping", "fastai"],
)
def test_a_pickled_module_gives_its_state_dict(tmp_path, write, wrap):
    model = Net()
    model.register_buffer("mask", torch.ones(2), persistent=False)
    write(wrap(model), tmp_path / "a")
    torch.testing.assert_close(read_weights(tmp_path / "a"), model.state_dict())


def test_a_weight_of_an_unknown_class_is_not_passed_over(tmp_path):
    torch.save(Net().state_dict() | {"head.weight": argparse.Namespace(packed=torch.ones(2))}, tmp_path / "a")
    with pytest.raises(WeightsError, match=r"head\.weight is a argparse\.Namespace"):
        read_weights(tmp_path / "a")


def test_a_torch_file_is_mapped_and_may_have_been_packed_again(tmp_path):
    torch.save(tensors := {"a": torch.ones(1000), "b": torch.arange(3)}, tmp_path / "a")
    with zipfile.ZipFile(tmp_path / "a") as original:
        for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            with zipfile.ZipFile(tmp_path / "b", "w", method) as packed:
                for name in original.namelist():
                    packed.writestr(name, original.read(name))
            torch.testing.assert_close(read_weights(tmp_path / "b"), tensors)
    mapped = open_checkpoint(tmp_path / "a").tensors["a"]
    with (tmp_path / "a").open("r+b") as file:
        file.seek(file.read().index(tensors["a"].numpy().tobytes()))
        file.write(bytes(4))
    assert mapped[:2].tolist() == [0, 1]


def test_a_tensor_cannot_reach_past_its_storage_or_the_limit(tmp_path):
    torch.save({"a": torch.ones(1).expand(2**40)}, tmp_path / "a")
    with pytest.raises(WeightsError, match="limit is 32 GiB"):
        read_weights(tmp_path / "a")
    torch.save({"a": torch.ones(77)}, tmp_path / "a", _use_new_zipfile_serialization=False)
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes().replace(b"KM\x85", b"KZ\x85"))
    with pytest.raises(WeightsError, match="damaged"):
        read_weights(tmp_path / "a")


def test_a_key_that_doubles_at_every_level_takes_no_time(tmp_path):
    key = pickle.EMPTY_TUPLE + (pickle.DUP + pickle.TUPLE2) * 200
    content = pickletools.optimize(pickle.dumps({"w": np.ones(2)}, 2))
    (tmp_path / "a").write_bytes(content[:-1] + key + pickle.NONE + pickle.SETITEM + pickle.STOP)
    assert list(read_weights(tmp_path / "a")) == ["w"]


def test_caffe2s_blobs_load(tmp_path):
    def build():
        return nn.Sequential(OrderedDict(conv1=nn.Conv2d(3, 4, 3), conv1_bn=nn.BatchNorm2d(4), pred=nn.Conv2d(4, 2, 1)))

    tensors = {name: torch.rand_like(t) for name, t in build().state_dict().items() if t.ndim}
    names = ["conv1_w", "conv1_b", "conv1_bn_s", "conv1_bn_b", "conv1_bn_rm", "conv1_bn_riv", "pred_w", "pred_b"]
    blobs = {name: tensor.numpy() for name, tensor in zip(names, tensors.values(), strict=True)}
    content = {"blobs": blobs | {"conv1_w_momentum": blobs["conv1_w"]}, "cfg": "MODEL: {}"}
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(content, 2))
    load_weights(model := build(), tmp_path)
    torch.testing.assert_close({name: model.state_dict()[name] for name in tensors}, tensors)


@pytest.mark.parametrize("compile", [torch.jit.script, lambda model: torch.jit.trace(model, torch.ones(1, 3, 2, 2))])
def test_torchscript_gives_its_tensors_as_they_run(tmp_path, monkeypatch, compile):
    compile(model := Net().eval()).save(tmp_path / "a.pt")
    monkeypatch.delattr(torch.jit, "load")
    checkpoint = open_checkpoint(tmp_path / "a.pt")
    torch.testing.assert_close(checkpoint.tensors, model.state_dict())
    layers = list(dict.fromkeys(name.rpartition(".")[0] or name for name in checkpoint.tensors))
    assert (checkpoint.format, checkpoint.order.is_run) == ("torchscript", True)
    assert layers == ["model.2", "model.0", "gain", "model.1", "head"]


def test_torchscript_with_a_layer_that_never_runs_claims_no_order(tmp_path):
    (model := Net().eval()).spare = nn.Linear(2, 2)
    torch.jit.trace(model, torch.ones(1, 3, 2, 2)).save(tmp_path / "a.pt")
    assert not open_checkpoint(tmp_path / "a.pt").order.places


def test_a_script_with_an_enum_is_read(tmp_path):
    torch.jit.script(model := PatchEmbed(4, 2, embed_dim=4)).save(tmp_path / "a.pt")
    torch.testing.assert_close(read_weights(tmp_path / "a.pt"), model.state_dict())


def test_frozen_torchscript_is_refused(tmp_path):
    torch.jit.freeze(torch.jit.script(Net().eval())).save(tmp_path / "a.pt")
    with pytest.raises(WeightsError, match=r"before torch\.jit\.freeze"):
        read_weights(tmp_path / "a.pt")
