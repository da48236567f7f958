import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pin_support import DETECTOR, FIXTURES, pretend_cuda, record_of, samples_with_boxes
from safetensors.torch import save_file
from training_support import assert_same_run, snapshot, tiny, train, train_until

import visgraft
from visgraft import VisgraftError
from visgraft.models.file import read_model, save_model
from visgraft.training.stepper import Stepper

QUICK = ["epochs=1", "model.pretrained=true"]


@pytest.mark.parametrize(
    "config",
    [
        {"augment": None, "optim": {"weight_decay": None}, "model": {"fit_head": None}},
        {"augment": [{"name": "RandomResizedCrop", "scale": (0.5, 1.0)}], "optim": {"options": {"betas": (0.8, 0.9)}}},
        {"optim": {"options": {"eps": np.float32(1e-6)}}},
    ],
)
def test_the_same_call_is_never_taken_for_another(photos, tmp_path, config, caplog):
    first = train(photos, tmp_path, "epochs=1", config=config)
    assert train(photos, tmp_path, "epochs=1", config=config) == first
    assert "already finished" in caplog.text


def test_turning_off_what_the_recipe_chose_is_refused(photos, tmp_path):
    def call(*overrides):
        arguments = {"weights": weights, "image_size": 32, "epochs": 1, "device": "cpu", "overrides": overrides}
        visgraft.train(photos, "test_resnet", out=tmp_path, **arguments)

    weights = visgraft.build_model("test_resnet", weights=False).state_dict()
    call()
    with pytest.raises(VisgraftError, match=r"freeze_stages was \d and is now not set"):
        call("model.freeze_stages=null")


def test_weights_may_move_but_not_change_even_once_finished(photos, tmp_path):
    old, new, out = tmp_path / "old.safetensors", tmp_path / "new.safetensors", tmp_path / "run"
    save_file(tiny().state_dict(), old)
    first = train(photos, out, *QUICK, weights=old)
    old.rename(new)
    before = snapshot(out)
    assert train(photos, out, *QUICK, weights=new) == first
    save_file({name: value + 1 for name, value in tiny().state_dict().items()}, new)
    with pytest.raises(VisgraftError, match="starting weights have changed"):
        train(photos, out, *QUICK, weights=new)
    assert snapshot(out) == before


def test_the_same_tensors_with_another_normalisation_are_refused(photos, tmp_path):
    source = train(photos, tmp_path / "source", "epochs=1").folder / "model.safetensors"
    train(photos, tmp_path / "run", *QUICK, weights=source)
    module, spec = read_model(source, trust_code=True)
    save_model(module, replace(spec, preprocessing=replace(spec.preprocessing, mean=(0.1, 0.1, 0.1))), source)
    with pytest.raises(VisgraftError, match="mean or std"):
        train(photos, tmp_path / "run", *QUICK, weights=source)


def test_a_model_given_by_path_is_found_from_another_directory(photos, tmp_path, monkeypatch):
    train(photos, tmp_path / "runs/source", "epochs=1")
    monkeypatch.chdir(tmp_path)
    first = train(photos, tmp_path / "run", *QUICK, "model.name=runs/source", trust_code=True)
    monkeypatch.chdir(tmp_path / "runs")
    assert train(photos, tmp_path / "run", *QUICK, "model.name=../runs/source", trust_code=True) == first


def test_a_change_to_a_resolved_config_names_what_stays(photos, tmp_path, caplog):
    config = shutil.copy(train(photos, tmp_path / "a", "epochs=1").folder / "config.yaml", tmp_path / "copy.yaml")
    visgraft.train(config=config, out=tmp_path / "b", seed=5)
    assert "still sets" not in caplog.text
    visgraft.train(config=config, out=tmp_path / "c", overrides=["preset=probe"])
    assert "preset differs from the config's, but the config still sets epochs=1, image_size=16" in caplog.text


def test_a_config_from_before_a_setting_was_added_gets_that_warning_too(photos, tmp_path, caplog):
    config = FIXTURES / "run_v1/stopped/config.yaml"
    visgraft.train(photos, config=config, out=tmp_path, overrides=["preset=probe"])
    assert "preset differs from the config's, but the config still sets epochs=2" in caplog.text


def test_a_detector_begun_on_a_gpu_keeps_its_size_on_a_cpu(tmp_path, monkeypatch, caplog):
    arguments = {"config": {"model": DETECTOR}, "weights": False, "device": "cpu"}
    with monkeypatch.context() as patch:
        pretend_cuda(patch)
        record_of(samples_with_boxes(10), tmp_path, **arguments)
    record_of(samples_with_boxes(10), tmp_path, **arguments)
    assert caplog.text.count("at 800x1333") == 2


def test_settings_without_effect_or_meaning_get_a_warning(photos, tmp_path, caplog):
    data = photos / "train"
    train(data, tmp_path, "epochs=1", "model.freeze=layer1", "model.unfreeze=[{epoch: 1, pattern: layer1}]", val=data)
    assert "'layer1' stays frozen" in caplog.text and "validation data is the training data" in caplog.text


def test_tensors_with_pretrained_false_are_refused(photos, tmp_path):
    with pytest.raises(VisgraftError, match="weights are given too"):
        train(photos, tmp_path, weights=tiny().state_dict())


def test_running_out_of_device_memory_names_the_ways_out(photos, tmp_path, monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Stepper, "step", fail)
    with pytest.raises(VisgraftError, match=r"out of memory.*optim\.accumulate"):
        train(photos, tmp_path)


def test_a_run_goes_on_with_the_pairs_that_it_began_with(photos, tmp_path, monkeypatch):
    """A later release may match more strictly."""
    weights = {name.replace("layer", "stage"): value for name, value in tiny().state_dict().items()}
    whole = train(photos, tmp_path / "whole", *QUICK, weights=weights).folder
    train_until(2, photos, tmp_path / "run", *QUICK, "checkpoint.every_steps=1", weights=weights)
    monkeypatch.setattr("visgraft.weights.load.find_plan", None)
    train(photos, tmp_path / "run", *QUICK, "checkpoint.every_steps=1", weights=weights)
    assert_same_run(whole, tmp_path / "run")
    assert "matched by name alone: the source does not say" in (tmp_path / "run" / "report.html").read_text()
