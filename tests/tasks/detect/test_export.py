import json

import numpy as np
import pytest
import torch
from detection_support import SETTINGS, draw_scenes, publish, train
from manual_support import documented_prepare
from torch import nn
from training_support import lines_of
from transformers.utils import torch_compilable_check

import visgraft
from visgraft.inference import export
from visgraft.inference.export import export_onnx
from visgraft.tasks.detect.export import Traceable, in_order_of

onnxruntime = pytest.importorskip("onnxruntime")

PADDED = {"size": {"max_height": 64, "max_width": 64}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}
FREE = ["batch", 3, "height", "width"]


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return draw_scenes(tmp_path_factory.mktemp("scenes") / "data", 3)


def trained(folder, scenes, kind, processor=None):
    publish(folder / "model", kind, processor)
    return train(scenes, folder / "model", folder / "run", "epochs=1").folder


@pytest.mark.parametrize("kind", SETTINGS)
def test_each_type_trains_with_the_tutorials_processor(tmp_path, scenes, kind):
    run = trained(tmp_path, scenes, kind, PADDED)
    assert 0 < lines_of(run)[0]["loss"] < 1000
    assert visgraft.load(run).module.pad_size == (64, 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "processor"), [*((kind, None) for kind in SETTINGS), ("conditional_detr", PADDED), ("rt_detr", PADDED)]
)
def test_each_type_exports_to_a_file_that_finds_what_predict_finds(tmp_path, scenes, kind, processor):
    run = trained(tmp_path, scenes, kind, processor)
    export_onnx(run, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    is_square = processor is None and SETTINGS[kind] is SETTINGS["rt_detr"]
    assert session.get_inputs()[0].shape == (["batch", 3, 64, 64] if is_square else FREE)
    steps = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])
    for photo in (scenes.parent / "1.png", scenes.parent / "2.png"):
        (scores,), (boxes,) = session.run(None, {"images": documented_prepare()(photo, steps)[None]})
        (found,) = visgraft.load(run).predict(photo, threshold=0)
        assert scores.max() == pytest.approx(found.boxes[0].confidence, abs=0.02)
        corners = boxes.clip(0, 1) * ([found.width, found.height] * 2)
        assert np.abs(corners - found.boxes[0].box).max(axis=1).min() < 1


class LikeDeformableDetr(nn.Module):
    def forward(self, images):
        height, width = images.shape[2:]
        sizes = torch.as_tensor([(height, width)])
        return (images + torch.linspace(0.5, width - 0.5, width) / sizes[0, 1],)


def test_a_trace_keeps_its_sizes_free():
    free = ({2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Traceable(LikeDeformableDetr()), (torch.zeros(1, 3, 8, 12),), dynamic_shapes=free)
    images = torch.randn(1, 3, 5, 7)
    torch.testing.assert_close(program.module()(images), LikeDeformableDetr()(images))


def test_queries_may_come_in_any_order_but_a_score_stays_with_its_box():
    scores, boxes, order = torch.rand(2, 9, 3), torch.rand(2, 9, 4), torch.arange(9).roll(2)
    torch.testing.assert_close(in_order_of((scores, boxes), (scores[:, order], boxes[:, order])), [scores, boxes])
    assert not all(map(torch.equal, in_order_of((scores, boxes), (scores[:, order], boxes)), (scores, boxes)))


class OfOneWidth(nn.Module):
    def forward(self, images):
        rows = images.mean(dim=(1, 2))[:, None] @ torch.ones(106, 4)
        torch_compilable_check(rows < 1e9, "a check on values, as RT-DETR v2 and D-FINE make")
        return rows.sigmoid(), rows.cos()


def test_a_detector_that_cannot_take_any_size_is_exported_at_one_and_says_so(tmp_path, monkeypatch, caplog):
    publish(tmp_path)
    spec = export.read_model(tmp_path)[1]
    monkeypatch.setattr(export, "read_model", lambda *_, **__: (OfOneWidth().eval(), spec))
    monkeypatch.setattr("visgraft.tasks.task.input_channels", lambda *_: 3)
    assert export_onnx(tmp_path, tmp_path / "out" / "m.onnx").shape == ("batch", 3, 64, 106)
    metadata = onnxruntime.InferenceSession(tmp_path / "out" / "m.onnx").get_modelmeta().custom_metadata_map
    steps = json.loads(metadata["preprocessing"])
    assert steps["resize"] == {"height": 64, "width": 106} and "round_down_to" not in steps
    assert "takes images squashed to 64x106" in caplog.text
