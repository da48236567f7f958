"""Models that take or give something other than the usual, from training to export."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from table_support import draw_valued
from torch import nn
from training_support import Tiny, train

import visgraft
from visgraft.inference.export import export_onnx
from visgraft.models import MODELS


@MODELS.register
def grey_test_net(num_classes):
    layers = [nn.Conv2d(1, 8, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, num_classes))


class Wrapping(Tiny):
    def forward(self, images):
        return {"features": images.mean(), "logits": super().forward(images)}


@MODELS.register
def wrapping_test_net(num_classes):
    return Wrapping(num_classes)


@pytest.mark.parametrize(("name", "mode"), [("grey_test_net", "L"), ("wrapping_test_net", "RGB")])
def test_it_trains_predicts_and_exports(photos, tmp_path, name, mode):
    result = train(photos, tmp_path / "run", f"model.name={name}", "model.fit_head=true", "optim.lr=1e-4")
    assert result.metrics["accuracy"] > 0.8
    export_onnx(result.folder, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    assert steps["color"] == mode

    image = Image.new("RGB", (16, 16), (200, 60, 40))
    pixels = (np.atleast_3d(image.convert(mode)) / 255 - steps["mean"]) / steps["std"]
    ((logits,),) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    (prediction,) = visgraft.load(result.folder, device="cpu").predict(image)
    assert prediction.confidence == pytest.approx(torch.tensor(logits).softmax(0).max().item(), abs=1e-3)


class Squeezing(Tiny):
    def forward(self, images):
        return super().forward(images).squeeze(-1)


@MODELS.register
def squeezing_test_net(num_classes):
    return Squeezing(num_classes)


def test_a_model_may_squeeze_its_one_output(tmp_path):
    table, settings = draw_valued(tmp_path, count=24), ["data.label_column=price", "model.fit_head=true"]
    result = train(table, tmp_path / "run", *settings, "model.name=squeezing_test_net")
    assert result.metrics == train(table, tmp_path / "plain", *settings).metrics
    export_onnx(result.folder, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"images": np.zeros((5, 3, 16, 16), np.float32)})[0].shape == (5, 1)


def test_a_model_of_four_channels_is_told_that_and_not_to_change_its_size(photos, tmp_path):
    with pytest.raises(visgraft.VisgraftError, match="takes 4 channels"):
        train(photos, tmp_path, "model.name=test_resnet", "model.options.in_chans=4")
