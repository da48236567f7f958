"""What a trained segmenter gives: its figures, masks, pictures, report and ONNX file."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import visgraft
from visgraft.core.errors import ConfigError, WriteError
from visgraft.inference.export import export_onnx
from visgraft.tasks.segment.metrics import summarised


@pytest.fixture(scope="module")
def predictor(trained):
    return visgraft.load(trained("segment").folder, device="cpu")


@pytest.fixture
def images(jobs, tmp_path):
    (tmp_path / "in").mkdir()
    for number in (1, 2, 5):
        shutil.copy(jobs["segment"].data / f"images/{number}.png", tmp_path / "in")
    return tmp_path / "in"


def test_the_figures_are_scikit_learns_on_the_written_masks_at_their_own_size(trained, jobs, tmp_path):
    shutil.copy(trained("segment").folder / "model.safetensors", tmp_path)
    predictor, data = visgraft.load(tmp_path / "model.safetensors"), jobs["segment"].data
    predictor.write(data / "images", tmp_path / "masks")
    held = visgraft.open_dataset(data, "val").key_list()
    truth, found = (
        np.concatenate([np.asarray(Image.open(folder / key.replace("images", "masks"))).ravel() for key in held])
        for folder in (data, tmp_path)
    )
    truth, found, metrics = truth[truth != 255], found[truth != 255], predictor.evaluate(data)
    assert metrics["miou"] == pytest.approx(jaccard_score(truth, found, average="macro"))
    assert metrics["pixel_accuracy"] == pytest.approx(accuracy_score(truth, found))
    assert Image.open(tmp_path / "masks/4.png").mode == "P"


def test_a_class_that_validation_never_shows_is_left_out_with_a_note():
    counts = np.array([[[6, 2, 0], [8, 2, 0], [6, 3, 1]]])
    evaluation = summarised([(np.array([0]), {"counts": counts, "loss": np.ones(1), "map": np.zeros((1, 1))})], "abc")
    assert evaluation.metrics["miou"] == pytest.approx((6 / 8 + 2 / 3) / 2) and "'c'" in evaluation.notes[0]


def test_masks_of_like_named_images_stay_apart(predictor, images, tmp_path):
    shutil.copytree(images, tmp_path / "more")
    Image.open(images / "2.png").save(images / "1.jpg")
    shutil.copy(images / "2.png", images / "1-2.png")
    predictor.write([images, tmp_path / "more"], tmp_path / "out", draw=tmp_path / "drawn")
    names = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.png"))
    assert names == ["in/1-2.png", "in/1-3.png", "in/1.png", "in/2.png", "in/5.png", *(f"more/{n}.png" for n in "125")]
    assert len(list((tmp_path / "drawn").glob("*.mask*.jpg"))) == 8


def test_masks_replace_neither_photos_nor_labels_and_are_no_inputs_later(predictor, images, tmp_path):
    shutil.copytree(images, tmp_path / "labels")
    (tmp_path / "suffixed").mkdir()
    shutil.copy(images / "1.png", tmp_path / "suffixed" / "1_mask.png")
    refused = {images: "an input", tmp_path / "labels": "your own work", tmp_path / "suffixed": "no predictions"}
    for out, reason in refused.items():
        with pytest.raises(WriteError, match=reason):
            predictor.write(images, out)
    for _ in range(2):
        predictor.write(images, images / "masks")
    assert sorted(path.name for path in (images / "masks").rglob("*")) == ["1.png", "2.png", "5.png"]
    with pytest.raises(ConfigError, match="Give --out a folder"):
        predictor.write(images / "1.png", tmp_path / "mask.png")


def test_a_table_gives_each_classes_share(predictor, images, tmp_path):
    predictor.write(images / "2.png", tmp_path / "out.json")
    (entry,), (result,) = json.loads((tmp_path / "out.json").read_text()), predictor.predict(images / "2.png")
    assert (entry["height"], entry["width"]) == result.class_map.shape == (90, 90)
    assert entry["shares"][predictor.spec.classes[2]] == pytest.approx((result.class_map == 2).mean(), abs=1e-6)


def test_the_report_shows_the_worst_images(trained):
    page = (trained("segment").folder / "report.html").read_text()
    assert "lowest mean IoU" in page and page.count("data:image/jpeg") >= 4 and "could not be read" not in page


def test_the_onnx_file_gives_the_masks_of_predict(predictor, trained, images, tmp_path):
    import onnxruntime

    export_onnx(trained("segment").folder, tmp_path / "model.onnx")
    own, photo = predictor.spec.preprocessing, Image.open(images / "2.png")
    pixels = (np.asarray(photo.resize(own.size[::-1], Image.Resampling.BILINEAR)) / 255 - own.mean) / own.std
    feed = {"images": pixels.transpose(2, 0, 1)[None].astype(np.float32)}
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["logits"], feed)
    found = F.interpolate(torch.from_numpy(logits), photo.size[::-1], mode="bilinear")[0].argmax(0).numpy()
    assert (found == predictor.predict(images / "2.png")[0].class_map).mean() > 0.99
