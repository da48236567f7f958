"""Run folders of version 1 that a signal stopped. Each must end as it did when the release went on with it."""

import json
import shutil

import pytest
import torch
from pin_support import DETECTOR, FIXTURES, pairs, samples_with_boxes
from report_support import Page
from safetensors.torch import load_file

import visgraft

STOPPED = FIXTURES / "stopped_v1"
COMMON = ["seed=1", "device=cpu", "checkpoint.keep=1", "validate_every=1"]
# With the usual eps, Adam would turn the rounding of a gradient that is zero into a whole step.
STEADY = "optim.options={eps: 0.001}"
AVERAGED = [STEADY, "optim.lr=0.01", "optim.ema=0.9"]


def classifier(out, *overrides):
    settings = [*COMMON, "image_size=16", "epochs=3", "batch_size=8", "model.freeze=[]", *overrides]
    weights = STOPPED / "classifier.safetensors"
    return visgraft.train(pairs(27), "training_support:tiny", weights=weights, out=out, overrides=settings)


def detector(out):
    settings = [*COMMON, "image_size=32", "epochs=2", "batch_size=3", "optim.lr=0.001", STEADY]
    weights = STOPPED / "detector.safetensors"
    return visgraft.train(
        samples_with_boxes(10), config={"model": DETECTOR}, weights=weights, out=out, overrides=settings
    )


# The step at which each was stopped, and the call that began it.
RUNS = {
    "head_just_fitted": (0, lambda out: classifier(out, *AVERAGED)),
    "head_and_average": (4, lambda out: classifier(out, *AVERAGED)),
    # Its weight decay ruins the model, so the weights and predictions that count are those kept in the checkpoint.
    "head_stays_best": (4, lambda out: classifier(out, "optim.lr=0.001", "optim.weight_decay=1000", "precision=fp16")),
    "detector_halfway": (4, detector),
    "detector_last_step": (6, detector),
}


def lines_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def flat(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {name: leaf for key, inner in items for name, leaf in flat(inner, f"{path}/{key}").items()}
    return {path: value}


@pytest.mark.parametrize("name", RUNS)
def test_it_goes_on_to_the_same_end(tmp_path, caplog, name):
    (step, train), folder = RUNS[name], shutil.copytree(STOPPED / name, tmp_path / "run")
    train(folder)
    assert f"Continuing from step {step} of" in caplog.text
    assert (folder / "run.json").read_bytes() == (STOPPED / name / "run.json").read_bytes()

    end = STOPPED / "ends" / name.replace("last_step", "halfway").replace("just_fitted", "and_average")
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (folder, end)), atol=2e-5, rtol=0)
    for read in (lambda each: json.loads((each / "summary.json").read_text()), lines_of):
        found, expected = flat(read(folder)), flat(read(end))
        if name == "head_stays_best":  # Half precision rounds too coarsely for its losses to be compared.
            expected = {key: value for key, value in expected.items() if not key.endswith(("loss", "val_accuracy"))}
        assert {key: found.get(key) for key in expected} == pytest.approx(expected, rel=1e-3)
    assert len(lines_of(folder)) == len(lines_of(end))
    assert Page(folder / "report.html").all("table")


@pytest.mark.parametrize("name", ["head_and_average", "detector_halfway"])
def test_it_goes_on_without_its_starting_weights(tmp_path, monkeypatch, name):
    stored, folder = STOPPED, shutil.copytree(STOPPED / name, tmp_path / "run")
    monkeypatch.setitem(globals(), "STOPPED", tmp_path)
    RUNS[name][1](folder)
    models = (load_file(each / "model.safetensors") for each in (folder, stored / "ends" / name))
    torch.testing.assert_close(*models, atol=2e-5, rtol=0)
