"""What the release made of deep, transparent, profiled and subtly damaged images. Its models and runs keep that."""

import json
import shutil

import numpy as np
import pytest
import torch
from pin_support import FIXTURES
from training_support import train, weights_of

import visgraft

STORED = FIXTURES / "pixels_v1"
SETTINGS = ["model.pretrained=true", "optim.name=sgd", "final_model=last", "batch_size=4", "data.on_error=skip"]


def test_a_model_decodes_and_predicts_as_it_did():
    predictor = visgraft.load(STORED / "model.safetensors", device="cpu", trust_code=True)
    dataset = visgraft.open_dataset(STORED / "data", pixel_rules=predictor.spec.pixel_rules)
    keys = [dataset.key(index) for index in range(len(dataset))]
    with np.load(STORED / "decoded.npz") as decoded:
        assert len(decoded) == len(dataset) - 1
        for key, pixels in decoded.items():
            np.testing.assert_array_equal(dataset[keys.index(key)].image, pixels, key)
    chances = json.loads((STORED / "chance_of_a.json").read_text())
    results = predictor.predict([STORED / "data" / key for key in chances], top_k=2)
    assert [dict(result.top)["a"] for result in results] == pytest.approx(list(chances.values()), abs=1e-4)


def test_a_stopped_run_skips_the_same_images_and_ends_the_same(tmp_path, caplog):
    folder = shutil.copytree(STORED / "stopped", tmp_path / "run")
    train(STORED / "data", folder, *SETTINGS, weights=FIXTURES / "stopped_v1" / "classifier.safetensors")
    assert "Continuing from step 3 of 6" in caplog.text
    torch.testing.assert_close(weights_of(folder), weights_of(STORED), atol=2e-5, rtol=0)
    found, stored = (
        visgraft.models.read_model(each, trust_code=True)[1] for each in (folder, STORED / "model.safetensors")
    )
    assert found == stored and found.version == 1

    # That the old run let two damaged files pass does not let them into a new one.
    new = train(STORED / "data", tmp_path / "new", "epochs=0", "model.fit_head=true", "data.on_error=skip")
    skipped = json.loads((new.folder / "summary.json").read_text())["skipped_images"]
    assert {each["key"] for each in skipped} >= {"a/half.jpg", "b/cut.jpg"}
