"""Features, matrices and tables; open files and datasets as images; and runs side by side."""

import html
import io
import re

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from dense_support import write_stored_model
from detection_support import publish
from ladder_support import MODELS, Job, draw, save_weights, steered
from PIL import Image
from torchvision.datasets import ImageFolder
from training_support import command, draw_photos, run, train

import visgraft
from visgraft.core.errors import ConfigError, DataError, ModelError, RunError
from visgraft.runs.comparison import comparison


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return draw_photos(tmp_path_factory.mktemp("notebook") / "photos", 7)


@pytest.fixture(scope="module")
def result(photos):
    return train(photos, photos.parent / "run")


@pytest.fixture(scope="module")
def predictor(result):
    return visgraft.load(result.folder, trust_code=True)


def test_the_head_turns_the_features_into_the_probabilities(predictor, photos):
    features, probabilities = predictor.embed(photos, batch_size=8), predictor.probabilities(photos)
    assert features.shape == (21, 8) and features.dtype == probabilities.dtype == np.float32
    scores = predictor.spec.output_scale.restore(predictor.module.fc(torch.tensor(features)))
    np.testing.assert_allclose(scores.softmax(1).detach(), probabilities, atol=1e-5)
    assert probabilities.max(axis=1) == pytest.approx([each.confidence for each in predictor.predict(photos)])


def test_a_bare_backbone_gives_timms_features_and_so_does_a_head_that_was_fitted_on_it(tmp_path):
    job = Job(draw(tmp_path / "data", images=48, side=16), save_weights(tmp_path / "w.safetensors"))
    with steered(pools=True):
        trained = visgraft.load(job.but("stages=[head]").train(tmp_path / "run").folder)
    model = timm.create_model("test_vit", num_classes=0, img_size=16, **MODELS["test_vit"]).eval()
    model.load_state_dict(visgraft.read_weights(job.weights))
    sizing = {"input_size": (3, 16, 16), "crop_pct": 1.0}
    timm.models._hub.save_for_hf(
        model, tmp_path / "bare", {"pretrained_cfg": sizing}, MODELS["test_vit"] | {"img_size": 16}, True
    )
    image, bare = Image.open(tmp_path / "data" / "0.png"), visgraft.load(tmp_path / "bare")
    expected = model(timm.data.create_transform(**timm.data.resolve_model_data_config(model) | sizing)(image)[None])
    assert "pooled_stages" in trained.spec.options
    for each in (bare, trained):
        np.testing.assert_allclose(each.embed(image), expected.detach(), atol=1e-4)
    with pytest.raises(ModelError, match="backbone with no classes"):
        bare.predict(image)


@pytest.mark.hub
def test_a_backbone_goes_by_its_timm_name(photos):
    assert visgraft.load("resnet18", image_size=32).embed(photos).shape == (21, 512)


@pytest.mark.parametrize("kind", ["detect", "tiles", "segment", "detr"])
def test_models_of_boxes_and_masks_give_features_too(kind, photos, tmp_path):
    path = tmp_path / "model.safetensors"
    publish(path := tmp_path / kind) if kind == "detr" else write_stored_model(kind, path)
    model = visgraft.load(path)
    features = model.embed(photos / "red")
    assert features.ndim == 2 and len(np.unique(features, axis=0)) == 7
    with pytest.raises(ConfigError, match="no row of probabilities"):
        model.probabilities(photos)


def test_the_command_writes_paths_and_features_without_the_damaged(result, predictor, photos, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"no picture")
    words = ["embed", result.folder, tmp_path / "bad.jpg", photos, "--out", tmp_path / "f.npz", "--trust-code"]
    assert run(command(*words)).returncode == 2 and not (tmp_path / "f.npz").exists()
    assert run(command(*words, "--skip-damaged", "--batch-size", 5)).returncode == 0
    with np.load(tmp_path / "f.npz") as found:
        assert found["paths"].tolist() == [each.path for each in predictor.predict(photos)]
        np.testing.assert_allclose(found["features"], predictor.embed(photos), atol=1e-5)


def test_open_files_and_datasets_give_what_their_paths_do(predictor, photos):
    folder = ImageFolder(photos, loader=lambda path: path)
    paths = [path for path, _ in folder.samples]
    expected = predictor.probabilities(paths)
    np.testing.assert_array_equal(predictor.probabilities(folder), expected)
    np.testing.assert_array_equal(predictor.probabilities(pd.Series(paths, index=range(5, 26))), expected)
    ours = visgraft.open_dataset(photos)
    assert sorted(predictor.rows(ours), key=str) == sorted(predictor.rows(paths), key=str)
    with open(paths[0], "rb") as file:  # noqa: PTH123
        assert predictor.predict(file) == predictor.predict(paths[0])
    Image.open(paths[0]).save(written := io.BytesIO(), "PNG")
    assert predictor.predict([written])[0].confidence == pytest.approx(expected[0].max())
    with pytest.raises(DataError, match="is closed"):
        predictor.predict(file)


def test_results_become_frames_and_a_run_shows_its_report(result, predictor, photos):
    assert pd.DataFrame(result.history).set_index("step")["val_accuracy"].dropna().index.tolist() == [3, 6]
    assert list(pd.DataFrame(predictor.rows(photos, top_k=2))) == [
        "path",
        "label",
        "confidence",
        "label_2",
        "confidence_2",
    ]
    assert pd.DataFrame(predictor.predict(photos))["confidence"].between(0, 1).all()
    page = re.fullmatch(r'<iframe sandbox srcdoc="([^"<]*)"[^<]*</iframe>', result._repr_html_())[1]
    assert html.unescape(page) == (result.folder / "report.html").read_text(encoding="utf-8")


def test_compare_shows_metrics_time_and_only_the_settings_that_differ(result, photos, tmp_path, caplog):
    other = train(photos, tmp_path / "other", "optim.lr=0.5")
    done = run(command("compare", result.folder, other.folder))
    rows = {name: cells for name, *cells in map(str.split, filter(None, done.stdout.splitlines()[1:]))}
    metrics = ["accuracy", "balanced_accuracy", "f1", "ece", "count", "baseline"]
    assert list(rows) == [*metrics, "steps", "time", "optim.lr"] and not done.stderr
    assert rows["accuracy"] == [f"{each.metrics['accuracy']:.3f}" for each in (result, other)]
    assert rows["optim.lr"] == ["0.02", "0.5"] and rows["time"][1::2] == ["s", "s"]
    train(photos, tmp_path / "resplit", "data.val_fraction=0.4")
    (tmp_path / "resplit" / "summary.json").unlink()
    assert (
        "unfinished" in "".join(comparison([result.folder, tmp_path / "resplit"])) and "different images" in caplog.text
    )
    with pytest.raises(RunError, match="not a run folder"):
        comparison([photos])
