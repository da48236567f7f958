"""Our detector's sizes, tiles, threshold and ONNX file, and the class head on DETR's queries."""

import json
import logging

import numpy as np
import pytest
import torch
from dense_support import brief, draw_specks
from detection_support import draw_scenes, publish, rewrite_boxes
from ladder_support import climbed, train_in_pieces
from PIL import Image
from torchvision.ops import box_iou
from training_support import assert_same_run, weights_of

import visgraft
from visgraft.config.request import gather_request
from visgraft.inference.export import export_onnx
from visgraft.tasks.detect import coverage, recipe
from visgraft.tasks.detect.export import nearest_to
from visgraft.tasks.detect.object_sizes import input_sizes
from visgraft.tasks.detect.tiling import Tiles
from visgraft.tasks.detect.verdicts import best_threshold


def sizes(folder, size, side, *given):
    request = gather_request(None, {}, given, has_tensors=False)
    return input_sizes(request, visgraft.open_dataset(draw_specks(folder, 1, size, side)), on_cpu=True)


def test_the_input_follows_the_objects(tmp_path):
    large, small = (sizes(tmp_path / str(side), (600, 800), side) for side in (200, 30))
    assert large.keys() == small.keys() == {"image_size"} and large["image_size"][0] < 0.6 * small["image_size"][0]
    assert small["image_size"][1] / small["image_size"][0] == pytest.approx(4 / 3, abs=0.01)


def test_specks_get_tiles_unless_the_user_has_chosen_a_size(tmp_path):
    chosen = sizes(tmp_path / "open", (1500, 2000), 20)
    assert chosen["tile_size"] and 20 * chosen["image_size"][0] / 1500 >= 12
    assert "tile_size" not in sizes(tmp_path / "given", (1500, 2000), 20, "image_size=320")


def test_specks_that_the_model_cannot_see_are_said(jobs, tmp_path, caplog):
    jobs["detect"].but("epochs=0", data=draw_specks(tmp_path / "data", 5)).train(tmp_path / "run")
    assert "too small to find" in caplog.text


def test_the_boxes_of_a_tile_lie_on_their_objects(tmp_path):
    tiles = Tiles(visgraft.open_dataset(draw_specks(tmp_path / "data", 3, side=16)), (120, 160), (48, 48))
    for sample in tiles:
        assert sample.image.shape == (48, 48, 3)
        for left, top, right, bottom in sample.boxes.round().astype(int):
            assert sample.image[top:bottom, left:right, 0].mean() > 190
    assert set(tiles.key_list()) == {"0.png", "1.png", "2.png"} and tiles.truth.counts()["speck"] >= 18


@pytest.fixture(scope="module")
def tiled(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiled")
    job = jobs["detect"].but("image_size=[72, 92]", "tile_size=32", data=draw_specks(folder / "data", 16, (72, 92)))
    with brief(800)[0]:
        return job.but("stages=[head]").train(folder / "run")


def test_a_model_of_tiles_finds_each_speck_once(tiled, tmp_path):
    assert tiled.metrics["ap50"] > 0.9
    data = visgraft.open_dataset(draw_specks(tmp_path / "new", 4, (72, 92), seed=5))
    for sample, found in zip(data, visgraft.load(tiled.folder).predict([each.image for each in data]), strict=True):
        overlaps = box_iou(torch.tensor(sample.boxes), torch.tensor([each.box for each in found.boxes]))
        assert overlaps.shape == (3, 3) and overlaps.amax(dim=1).min() > 0.5


@pytest.mark.parametrize("kind", ["whole", pytest.param("tiles", marks=pytest.mark.slow)])
def test_the_onnx_file_gives_the_final_boxes_of_predict(kind, trained, jobs, request, tmp_path):
    import onnxruntime

    folder = (trained("detect") if kind == "whole" else request.getfixturevalue("tiled")).folder
    photo = Image.open((jobs["detect"].data.parent if kind == "whole" else folder.parent / "data") / "2.png")
    export_onnx(folder, tmp_path / "model.onnx")
    predictor, session = visgraft.load(folder), onnxruntime.InferenceSession(tmp_path / "model.onnx")
    own, threshold = predictor.spec.preprocessing, float(session.get_modelmeta().custom_metadata_map["threshold"])
    pixels = (np.asarray(photo.resize(own.size[::-1], Image.Resampling.BILINEAR)) / 255 - own.mean) / own.std
    (scores,), (boxes,) = session.run(None, {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)})
    expected = [each.box for each in predictor.predict(photo)[0].boxes]
    assert expected and threshold == predictor.spec.thresholds[0]
    np.testing.assert_allclose(boxes[scores.max(axis=1) >= threshold] * np.tile(photo.size, 2), expected, atol=0.5)


def test_the_check_of_an_export_excuses_a_few_rows_but_no_wrong_graph():
    wanted = [torch.rand(1, 20, 2), torch.rand(1, 20, 4)]
    shuffled = [each.flip(1).clone() for each in wanted]
    shuffled[1][0, 3] += 0.5
    torch.testing.assert_close(nearest_to(wanted, shuffled), wanted)
    assert not torch.allclose(nearest_to(wanted, [wanted[0], wanted[1] + 0.01])[1], wanted[1])


def test_the_threshold_lies_between_the_hits_and_the_false_boxes(tmp_path):
    data = visgraft.open_dataset(draw_specks(tmp_path / "data", 1))
    found = {
        "boxes": np.vstack([data[0].boxes, [[0, 0, 99, 99]] * 3]), "box_labels": np.zeros(6, int),
        "confidences": np.array([0.9, 0.5, 0.4, 0.2, 0.19, 0.1]), "image_indices": np.zeros(6, int),
    }  # fmt: skip
    assert best_threshold(found, data) == pytest.approx(0.3, abs=0.011)
    assert best_threshold({name: values[3:] for name, values in found.items()}, data) is None


@pytest.fixture
def detr(tmp_path, monkeypatch):
    """A tiny detector in the place of the pretrained one, which is sure of every query and gives the middle half."""
    model = publish(tmp_path / "detr")
    with torch.no_grad():
        model.bbox_predictor.layers[-1].weight.zero_(), model.bbox_predictor.layers[-1].bias.zero_()
        model.class_labels_classifier.bias[-1] = -20
    model.save_pretrained(tmp_path / "detr")
    for module in (coverage, recipe):
        monkeypatch.setattr(module, "PRETRAINED", str(tmp_path / "detr"))
    return model


class Default:
    def __init__(self, data):
        self.data = data

    def train(self, out):
        settings = ["image_size=64", "seed=0", "device=cpu", "stages=[head]", "checkpoint.every_steps=20"]
        return visgraft.train(self.data, val=self.data, out=out, overrides=settings)


def test_a_detector_that_finds_the_boxes_gets_only_a_class_head(detr, tmp_path):
    data = draw_scenes(tmp_path / "data", 12, sizes=[(80, 120)])
    rewrite_boxes(data, lambda *_: [30, 20, 60, 40])
    Default(data).train(tmp_path / "run")
    assert visgraft.load(tmp_path / "run").spec.model == "transformers/detr"
    assert climbed(tmp_path / "run")[0][0] == "head"
    before, after = detr.state_dict(), weights_of(tmp_path / "run")
    changed = [name for name in before if not torch.equal(before[name], after[f"model.{name}"])]
    assert changed == ["class_labels_classifier.weight", "class_labels_classifier.bias"]
    assert train_in_pieces(Default(data), tmp_path / "broken") >= 2
    assert_same_run(tmp_path / "run", tmp_path / "broken")


def test_one_that_misses_them_is_not_used(detr, tmp_path, caplog):
    settings = gather_request(None, {}, ["image_size=64"], has_tensors=False).settings
    with caplog.at_level(logging.INFO):
        data = visgraft.open_dataset(draw_specks(tmp_path / "data", 9))
        assert not coverage.finds_the_boxes(data, settings, torch.device("cpu"))
    assert "finds 0% of the boxes in 4 training images" in caplog.text


def test_where_few_images_have_boxes_both_sides_of_our_split_get_some(tmp_path):
    path = draw_specks(tmp_path / "data", 20, (20, 40))
    whole = json.loads(path.read_text())
    for first in range(0, 20, 2):
        some = [box for box in whole["annotations"] if box["image_id"] in (first, first + 1)]
        path.write_text(json.dumps(whole | {"annotations": some}))
        assert [visgraft.open_dataset(path, split).truth.counts() for split in ("train", "val")] == [{"speck": 3}] * 2
