"""What a run of either task shares with every other: resuming, many processes, other data forms and export."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from table_support import FITTED, TAGS, TARGETS, draw_tagged, draw_valued, pretrained, read_table
from training_support import assert_same_run, command, run, train, train_command, train_until, weights_of

import visgraft
from visgraft.inference.export import export_onnx
from visgraft.models import ModelSpec
from visgraft.tasks.presenter import PredictOptions
from visgraft.tasks.table import task_named


@pytest.fixture(scope="module", params=["multilabel", "regress"])
def task(request):
    return request.param


@pytest.fixture(scope="module")
def table(task, tmp_path_factory):
    return {"multilabel": draw_tagged, "regress": draw_valued}[task](tmp_path_factory.mktemp(task), count=28)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "start.safetensors"
    save_file(pretrained()["weights"], path)
    return [*FITTED, f"model.weights={path}"]


@pytest.mark.parametrize("step", [0, 2, 5])
@pytest.mark.parametrize("is_fitted", [True, False])
def test_resuming_is_exact(table, fitted, tmp_path, is_fitted, step):
    settings = [*fitted * is_fitted, "checkpoint.every_steps=1", "augment=[HorizontalFlip, MixUp]", "optim.ema=0.9"]
    train(table, tmp_path / "unbroken", *settings)
    train_until(step, table, tmp_path / "broken", *settings)
    train(table, tmp_path / "broken", *settings)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")
    (tmp_path / "broken/model.safetensors").unlink()
    train(table, tmp_path / "broken", *settings)
    assert_same_run(tmp_path / "broken", tmp_path / "unbroken")


@pytest.mark.parametrize("is_fitted", [True, False])
def test_two_processes_train_as_one_does(table, task, fitted, tmp_path, is_fitted):
    # 21 images at batch 5 end each epoch with a single one, which leaves a rank empty.
    settings = [*fitted * is_fitted, "model.options.plain=true", "optim.name=sgd", "batch_size=5", "final_model=last"]
    settings += ["model.skip=[layer1.1, layer10.1]"] * is_fitted
    one = train(table, tmp_path / "one", *settings)
    job = run(train_command(table, tmp_path / "two", *settings, processes=2))
    assert job.returncode == 0, job.stderr
    assert task in job.stderr.splitlines()[0]
    torch.testing.assert_close(weights_of(tmp_path / "one"), weights_of(tmp_path / "two"), atol=1e-3, rtol=1e-3)
    job = run(command("evaluate", tmp_path / "two", table, "--json", "--trust-code", processes=2))
    figures = {name: value for name, value in one.metrics.items() if not isinstance(value, dict | list)}
    assert {name: json.loads(job.stdout)[name] for name in figures} == pytest.approx(figures, rel=1e-3)


def test_packed_data_and_a_users_dataset_train_as_the_table_does(table, task, fitted, tmp_path):
    settings = [*fitted, "epochs=0"]
    train(table, tmp_path / "table", *settings)
    visgraft.data.pack_dataset(table, tmp_path / "packed")
    train(tmp_path / "packed", tmp_path / "pack", *settings)
    names = {"multilabel": TAGS, "regress": TARGETS}[task]
    pairs = {"train": [], "val": []}
    for row in read_table(table):
        pairs[row["split"]].append(
            (Image.open(table.parent / row["image"]), np.array([row[name] for name in names], float))
        )
    train(pairs["train"], tmp_path / "pairs", *settings, val=pairs["val"])
    for other in ("pack", "pairs"):
        torch.testing.assert_close(weights_of(tmp_path / other), weights_of(tmp_path / "table"), atol=1e-3, rtol=1e-3)


def test_the_whole_image_is_seen_and_onnx_gives_what_predict_does(table, task, fitted, tmp_path):
    train(table, tmp_path / "run", *fitted)
    export_onnx(tmp_path / "run", tmp_path / "model.onnx", trust_code=True)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    steps = json.loads(metadata["preprocessing"])
    assert metadata["task"] == task and (steps["resize"], steps["center_crop"]) == ({"height": 16, "width": 16}, None)

    wide = np.full((16, 64, 3), 60, np.uint8)
    wide[:, :16, 0] = 220
    pixels = np.asarray(Image.fromarray(wide).resize((16, 16), Image.Resampling[steps["interpolation"].upper()]))
    images = ((pixels / 255 - steps["mean"]) / steps["std"]).transpose(2, 0, 1)[None].astype(np.float32)
    ((outputs,),) = session.run(None, {"images": images})
    predictor = visgraft.load(tmp_path / "run", device="cpu", trust_code=True)
    (result,) = predictor.predict(wide)
    if task == "regress":
        assert outputs == pytest.approx(list(result.values.values()), rel=0.03)
    else:
        assert 1 / (1 + np.exp(-outputs)) == pytest.approx(list(result.probabilities.values()), abs=0.01)
        assert tuple(json.loads(metadata["thresholds"])) == predictor.spec.thresholds


@pytest.mark.parametrize("setting", ["optim.label_smoothing=0.1", "optim.class_weights=balanced"])
def test_a_setting_that_the_task_cannot_use_is_refused(table, task, tmp_path, setting):
    with pytest.raises(visgraft.VisgraftError, match=f"{setting.partition('=')[0]} does not apply to the task {task}"):
        train(table, tmp_path / "run", setting)
    assert not (tmp_path / "run").exists()


def test_a_name_that_is_also_a_fixed_column_gets_a_column_of_its_own(task):
    spec = ModelSpec(model="resnet18", task=task, classes=["labels", "path", "path (tag)"])
    assert (
        task_named(task).presenter(spec).columns(PredictOptions())
        == {
            "multilabel": ["path", "labels", "labels (tag)", "path (tag) (tag)", "path (tag)"],
            "regress": ["path", "labels", "path (target)", "path (tag)"],
        }[task]
    )


def test_a_model_whose_scores_cannot_be_negative_is_refused(table, tmp_path):
    with pytest.raises(visgraft.VisgraftError, match=r"keeps its scores from going below zero\. .* of either sign"):
        train(table, tmp_path, "model.name=torchvision.models:squeezenet1_1", "image_size=32")


def test_the_stored_config_repeats_the_run_and_another_task_cannot_continue_it(table, task, fitted, tmp_path):
    train(table, tmp_path / "first", *fitted, task=task)
    visgraft.train(config=tmp_path / "first/config.yaml", out=tmp_path / "second")
    assert_same_run(tmp_path / "first", tmp_path / "second")
    assert train(table, tmp_path / "first", *fitted).folder == tmp_path / "first"
    with pytest.raises(visgraft.VisgraftError, match=f"task was '{task}' and is now 'classify'"):
        train(table, tmp_path / "first", *fitted, task="classify")
    with pytest.raises(visgraft.VisgraftError, match="Did you mean regress"):
        train(table, tmp_path / "third", task="regression")


def test_data_of_another_task_is_refused_by_evaluate(table, photos, tmp_path):
    train(photos, tmp_path, "epochs=1")
    with pytest.raises(visgraft.VisgraftError, match=table.name):
        visgraft.load(tmp_path, device="cpu", trust_code=True).evaluate(table)


def test_a_preview_shows_the_training_images(table, tmp_path):
    job = run(
        command("data", "preview", table, "--out", tmp_path / "preview.png", "--model", "test_resnet", "--count", 4)
    )
    assert job.returncode == 0, job.stderr
    assert Image.open(tmp_path / "preview.png").size == (338, 374)
