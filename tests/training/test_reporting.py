import json
import shutil
from importlib import import_module

import numpy as np
import pytest
from report_support import Page
from training_support import COLOURS, train

import visgraft


@pytest.fixture
def reported(monkeypatch, tmp_path):
    """Trains, and gives the report. `meanwhile` is called between the last step and the writing of the results."""
    module = import_module("visgraft.training.train")
    write_results = module.write_results

    def call(data, *overrides, meanwhile=lambda folder: None, **arguments):
        def write(folder, loop, inputs, *rest):
            meanwhile(folder)
            write_results(folder, loop, inputs, *rest)

        monkeypatch.setattr(module, "write_results", write)
        train(data, tmp_path / "run", *overrides, **arguments)
        return Page(tmp_path / "run" / "report.html")

    return call


@pytest.fixture
def mislabelled(photos, tmp_path):
    data = shutil.copytree(photos, tmp_path / "data")
    (data / "val/blue/0.png").rename(data / "val/red/blue.png")
    (data / "val/blue/2.png").rename(data / "val/green/blue.png")
    return data


def test_the_report_shows_the_final_models_mistakes(reported, mislabelled, tmp_path):
    (mislabelled / "train/red/broken.jpg").write_bytes(b"not an image")
    page = reported(mislabelled, "epochs=8", "data.on_error=skip")
    assert page.rows["confusion"][1:4] == [["blue", "1", "", ""], ["green", "1", "2", ""], ["red", "1", "", "2"]]

    pictures = page.pictures()
    predictor = visgraft.load(tmp_path / "run", trust_code=True)
    paths = [mislabelled / "val" / key.removeprefix("val/") for key in pictures]
    first, second = (each.confidence for each in predictor.predict(paths))
    assert first >= second and f"confidence {first:.3f}" in page.text["mistakes"]
    for picture in pictures.values():
        assert np.abs(np.asarray(picture)[:, :128].mean((0, 1)) - COLOURS["blue"]).max() < 15

    assert ["red", "7", "3"] in page.rows["data"] and "broken.jpg" in page.text["data"]
    assert ["optim.lr", "0.02"] in page.rows["settings"] and ["seed", "1"] in page.rows["provenance"]
    assert len(page.all("polyline")[0]["points"].split()) == 24


def test_the_validation_curves_begin_at_the_fitted_head_even_when_written_again(reported, photos, tmp_path):
    settings = ("epochs=2", "model.fit_head=true")
    lines = [each["points"] for each in reported(photos, *settings).all("polyline")]
    training, validation_loss, accuracy, *_ = ([float(point.split(",")[0]) for point in each.split()] for each in lines)
    assert len(accuracy) == 3 and validation_loss == accuracy and accuracy[0] < training[0]
    (tmp_path / "run" / "summary.json").unlink()
    assert [each["points"] for each in reported(photos, *settings).all("polyline")] == lines


def test_lost_images_and_spoilt_logs_do_not_cost_the_results(reported, mislabelled, tmp_path):
    def spoil(folder):
        (mislabelled / "val/red/blue.png").unlink()
        (folder / "provenance.json").write_text("{")
        with (folder / "metrics.jsonl").open("a") as file:
            file.write("[]\n{\n")

    page = reported(mislabelled, "epochs=8", meanwhile=spoil)
    assert len(page.pictures()) == 1 and "could not be read" in page.text["mistakes"]
    assert (tmp_path / "run" / "summary.json").exists()


def test_a_run_of_no_steps_has_a_report_without_the_secrets_of_its_urls(reported, photos):
    page = reported(photos, "epochs=0", "model.options={plain: 'https://me:hush@example.invalid/a?sig=hush'}")
    assert "example.invalid" in page.text["settings"] and "hush" not in "".join(page.text.values())


def test_a_detectors_report_has_its_classes_and_pictures(reported, tmp_path):
    pytest.importorskip("transformers")
    from detection_support import draw_scenes, publish

    publish(tmp_path / "detr")
    data = draw_scenes(tmp_path / "scenes", 6)
    page = reported(data, f"model.name={tmp_path / 'detr'}", "model.pretrained=true", "image_size=64", val=data)
    per_class = json.loads((tmp_path / "run" / "summary.json").read_text())["metrics"]["per_class"]
    assert sorted(page.rows["classes"][1:]) == [
        ["blue", "4", f"{per_class['blue']['ap']:.3f}"],
        ["red", "2", f"{per_class['red']['ap']:.3f}"],
    ]
    assert {"1.png", "2.png", "4.png", "5.png"} <= page.pictures().keys() and "confusion" not in page.text
