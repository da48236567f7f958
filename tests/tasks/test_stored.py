"""Run folders and model files of version 2. Each run was stopped after four of its six steps."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pin_support import FIXTURES, pixels
from training_support import train, weights_of

import visgraft
from visgraft.runs.training_features import read_training_features

STORED = FIXTURES / "run_v2"
SETTINGS = ["model.pretrained=true", "optim.name=sgd", "optim.lr=0.001", "final_model=last", "checkpoint.keep=1"]
TARGETS = {
    "multilabel": lambda number: np.array([number % 3 == 0, number % 3 < 2, number % 2 == 0]),
    "regress": lambda number: np.array([1e5 * 3.1 ** (number % 3), number / 100 - 0.1]),
}


def call(task, out):
    pairs = [(pixels(number), TARGETS[task](number)) for number in range(27)]
    return (pairs, out, *SETTINGS), {"weights": FIXTURES / "stopped_v1" / "classifier.safetensors"}


@pytest.mark.parametrize("task", TARGETS)
def test_a_stopped_run_ends_as_it_would_have(tmp_path, caplog, task):
    folder = shutil.copytree(STORED / task / "stopped", tmp_path / "run")
    arguments, keywords = call(task, folder)
    train(*arguments, **keywords)
    assert "Continuing from step 4 of 6" in caplog.text
    torch.testing.assert_close(weights_of(folder), weights_of(STORED / task), atol=1e-3, rtol=1e-4)
    found, stored = (visgraft.models.read_model(each, trust_code=True)[1] for each in (folder, STORED / task))
    assert replace(found, trained_on=None) == stored and stored.version == 2


@pytest.mark.parametrize("task", TARGETS)
def test_a_model_file_gives_what_it_gave(task):
    (result,) = visgraft.load(STORED / task, device="cpu", trust_code=True).predict(pixels(40))
    expected = json.loads((STORED / task / "prediction.json").read_text())
    assert result.as_json() == {
        name: pytest.approx(value, rel=1e-3) if isinstance(value, dict) else value for name, value in expected.items()
    }


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_a_model_reviews_as_it_did_and_knows_its_training_images(name):
    pytest.importorskip("onnxruntime")
    predictor = visgraft.load(STORED / "reviewed" / name, device="cpu", trust_code=True)
    expected = json.loads((STORED / "reviewed/prediction.json").read_text())
    found = predictor.rows([pixels(50), pixels(51), 255 - pixels(52)], max_error=0.2)
    assert found == [pytest.approx(row, abs=1e-3) for row in expected]
    assert predictor.evaluate([(pixels(number), number % 3) for number in range(20, 30)])["count"] == 3


def test_the_features_of_training_images_are_read():
    keys, features = read_training_features(STORED / "reviewed")
    assert len(set(keys)) == 27 and features.float().norm(dim=1).tolist() == pytest.approx([1] * 27, abs=1e-2)
