import sys
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file

from visgraft.cli.app import main
from visgraft.models import read_model

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def weights(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["visgraft", "weights", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return (ended.value.code, *capsys.readouterr())

    return run


def test_show_lists_tensors_and_what_was_set_aside(weights):
    status, out, _ = weights("show", FIXTURES / "mindspore/ckpt/tiny_train_ema.ckpt")
    assert status == 0
    assert "mindspore, 27 tensors, 2,725 values" in out
    assert "moments.* (17)" in out
    assert ["conv1.weight", "float32", "[8, 3, 3, 3]"] in [line.split(maxsplit=2) for line in out.splitlines()]


def test_show_describes_a_model_file(weights):
    assert "2 classes: cat, dog" in weights("show", FIXTURES / "model_v1.safetensors")[1]


def test_show_counts_in_order_and_keeps_names_from_steering_the_terminal(weights):
    torch.save({name: torch.ones(1) for name in ("layer10", "layer2", "z\x1b[2J")}, "a.pth")
    assert [line.split()[0] for line in weights("show", "a.pth")[1].splitlines()[1:]] == [
        "layer2",
        "layer10",
        r"z\x1b[2J",
    ]


def test_convert_keeps_the_sources_head_and_output(weights):
    original, images = torchvision.models.resnet18(num_classes=7).eval(), torch.rand(1, 3, 64, 64)
    torch.save({"model": original.state_dict()}, "a.pth")
    status, out, _ = weights("convert", "a.pth", "--into", "resnet18", "--out", "b.safetensors")
    assert (status, "wrote b.safetensors" in out) == (0, True)
    module, spec = read_model("b.safetensors")
    assert spec.classes == list("0123456")
    torch.testing.assert_close(module(images), original(images))


def test_convert_saves_no_random_head(weights):
    backbone = timm.create_model("resnet10t", num_classes=0).state_dict()
    torch.save(backbone, "a.pth")
    assert weights("convert", "a.pth", "--into", "resnet10t", "--out", "b.safetensors")[0] == 0
    torch.testing.assert_close(load_file("b.safetensors"), backbone)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.pth", "--out", "b.safetensors"], "no such file"),
        ([FIXTURES / "nnabla/tiny.h5", "--out", "b.safetensors"], "Nothing was changed"),
        ([FIXTURES / "nnabla/tiny.h5", "--out", "b.pth"], "b.safetensors"),
        ([FIXTURES / "nnabla/tiny.h5", "--out", "b.safetensors", "--rename", "a"], "OLD=NEW"),
        ([FIXTURES / "nnabla/tiny.h5", "--out", "kept"], "--overwrite"),
    ],
)
def test_a_mistake_ends_with_one_message_and_no_file(weights, tmp_path, arguments, cause):
    Path("kept").write_text("mine")
    status, out, error = weights("convert", "--into", "resnet10t", *arguments)
    assert (status, out, cause in error) == (2, "", True)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "mine")]


@pytest.mark.hub
def test_convert_carries_labels_and_preprocessing_over(weights):
    assert weights("convert", "hf:microsoft/resnet-50", "--into", "torchvision.models:resnet50", "--out", "b")[0] == 0
    (ours, spec), (theirs, their_spec) = read_model("b"), read_model("hf:microsoft/resnet-50")
    assert (spec.classes, spec.preprocessing) == (their_spec.classes, their_spec.preprocessing)
    images = torch.rand(1, 3, 64, 64)
    torch.testing.assert_close(ours(images), theirs(images), atol=2e-5, rtol=0)
