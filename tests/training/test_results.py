"""The model of an unfinished run, and what a finished one keeps."""

import json
import shutil

import pytest
import torch
from pin_support import FIXTURES
from safetensors.torch import load_file, save_file
from table_support import draw_valued
from training_support import Crash, assert_same_run, lines_of, snapshot, tiny, train, train_until, weights_of

import visgraft
from visgraft import VisgraftError
from visgraft.inference.export import export_onnx
from visgraft.training import finished
from visgraft.training.stepper import Stepper

OFTEN = "checkpoint.every_steps=1"


@pytest.fixture(scope="module")
def unbroken(photos, tmp_path_factory):
    return train(photos, tmp_path_factory.mktemp("unbroken")).folder


def newest(folder):
    return max(folder.glob("checkpoints/step-*"))


def load(folder):
    return visgraft.load(folder, trust_code=True)


def test_an_unfinished_run_gives_its_newest_model_and_then_its_best(photos, tmp_path, unbroken, caplog):
    train_until(0, photos, tmp_path, OFTEN)
    with pytest.raises(VisgraftError, match="no whole checkpoint yet"):
        load(tmp_path)
    train_until(2, photos, tmp_path, OFTEN)
    stored = load_file(newest(tmp_path))
    assert torch.equal(load(tmp_path).module.fc.weight, stored["trainer.model.fc.weight"])
    assert "is unfinished. Using its newest model, of step 2" in caplog.text
    assert not any(name.startswith(".model") for name in stored)  # Its tensors are not stored twice.

    train_until(5, photos, tmp_path, OFTEN)
    before, model = snapshot(tmp_path), load(tmp_path)
    assert "best model so far, of step 3" in caplog.text
    assert torch.equal(model.module.fc.weight, load_file(newest(tmp_path))["chosen.weights.fc.weight"])
    assert model.evaluate(photos)["accuracy"] == lines_of(tmp_path)[2]["val_accuracy"]
    assert snapshot(tmp_path) == before
    assert_same_run(train(photos, tmp_path).folder, unbroken)


def test_the_model_so_far_has_what_the_run_settled_and_can_be_exported(tmp_path):
    pytest.importorskip("onnxscript")
    table, folder, settings = draw_valued(tmp_path, count=20), tmp_path / "run", (OFTEN, "optim.ema=0.5")
    train(table, folder, *settings, "checkpoint.keep=1")
    finished = load(folder)
    for name in ("model.safetensors", "summary.json"):
        (folder / name).unlink()
    assert load(folder).spec.output_scale == finished.spec.output_scale is not None
    torch.testing.assert_close(load(folder).module.state_dict(), finished.module.state_dict(), atol=0, rtol=0)
    export_onnx(folder, tmp_path / "model.onnx", trust_code=True)
    with pytest.raises(VisgraftError, match="trust-code"):
        visgraft.load(folder)


def test_an_unfinished_run_of_version_1_says_how_to_get_its_model():
    with pytest.raises(VisgraftError, match=r"earlier visgraft.*Repeat its train command"):
        load(FIXTURES / "run_v1/stopped")


@pytest.mark.parametrize("keep", [[], ["checkpoint.keep=2"]], ids=str)
@pytest.mark.parametrize("damage", ["zeros", "cut"])
def test_a_damaged_model_is_noticed_and_made_again(photos, tmp_path, unbroken, damage, keep):
    path = train(photos, tmp_path, OFTEN, *keep).folder / "model.safetensors"
    assert len(list(tmp_path.glob("checkpoints/*"))) == (2 if keep else 1)
    content = path.read_bytes()
    path.write_bytes(content[:-900] + (bytes(8) + content[-892:] if damage == "zeros" else b""))
    for read in (load, visgraft.read_weights):
        with pytest.raises(VisgraftError, match="damaged"):
            read(tmp_path)
    train(photos, tmp_path, *keep)
    assert_same_run(tmp_path, unbroken)
    assert (tmp_path / "model.safetensors.damaged").exists()


def test_a_finished_run_keeps_one_copy_of_its_results(photos, tmp_path, unbroken):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    names = ["model.safetensors", "report.html", "summary.json"]
    held = sum(each.nbytes for name, each in load_file(newest(folder)).items() if name.startswith(".model.weights"))
    assert held == sum(each.nbytes for each in weights_of(folder).values())
    assert not any("optimizer" in name for name in load_file(newest(folder)))
    for name in names:
        (folder / name).unlink()
    with pytest.raises(VisgraftError, match="other settings"):
        train(photos, folder, "epochs=5")
    train(photos, folder)
    assert all((folder / name).read_bytes() == (unbroken / name).read_bytes() for name in names)


def test_a_kill_while_the_checkpoints_give_way_costs_nothing(photos, tmp_path, unbroken, monkeypatch):
    def crash(store):
        if store.looks_final():
            raise Crash

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(finished.CheckpointStore, "prune", crash)
        train(photos, tmp_path, OFTEN)
    assert_same_run(train(photos, tmp_path).folder, unbroken)
    assert len(list(tmp_path.glob("checkpoints/*"))) == 1


@pytest.mark.parametrize("fitted", [[], ["model.fit_head=true"]], ids=str)
def test_after_running_out_of_memory_the_folder_takes_new_settings(photos, tmp_path, monkeypatch, fitted):
    with monkeypatch.context() as patch, pytest.raises(VisgraftError, match=r"out of memory.*--batch-size"):
        patch.setattr(Stepper, "step", lambda *_: torch.empty(2**50))
        train(photos, tmp_path / "run", "batch_size=20", "seed=null", *fitted)
    train(photos, tmp_path / "run", *fitted)
    assert_same_run(tmp_path / "run", train(photos, tmp_path / "fresh", *fitted).folder)
    assert json.loads((tmp_path / "run/provenance.json").read_text())["restarts"] == []


@pytest.mark.parametrize("given_as", ["model.weights", "model.name"])
def test_the_checkpoint_is_enough_once_the_starting_file_is_gone(photos, tmp_path, monkeypatch, given_as):
    monkeypatch.chdir(tmp_path)
    own = visgraft.models.Preprocessing((16, 16), 0.6, "center", "bicubic", (0.1, 0.2, 0.3), (0.5, 0.5, 0.5))
    spec = visgraft.models.ModelSpec(model="training_support:tiny", classes=list("abc"), preprocessing=own)
    visgraft.models.save_model(tiny(), spec, "start.safetensors")
    settings = ["model.pretrained=true", f"{given_as}=start.safetensors", OFTEN]
    whole = train(photos, "whole", *settings, trust_code=True).folder
    train_until(2, photos, "run", *settings, trust_code=True)
    (tmp_path / "start.safetensors").unlink()
    assert_same_run(train(photos, "run", *settings, trust_code=True).folder, whole)
    assert train(photos, "run", *settings, trust_code=True).metrics


@pytest.mark.parametrize(("name", "value"), [("layer1.0.weight", torch.nan), ("layer10.1.running_var", torch.inf)])
def test_starting_weights_that_are_not_finite_are_named(photos, tmp_path, name, value):
    weights = tiny().state_dict()
    weights[name].view(-1)[0] = value
    save_file(weights, path := tmp_path / "start.safetensors")
    with pytest.raises(VisgraftError, match=f"not finite to {name}"):
        train(photos, tmp_path / "run", "model.pretrained=true", weights=path)
    assert not (tmp_path / "run").exists()


def test_a_run_that_diverged_fails_each_time(photos, tmp_path):
    for _ in range(2):
        with pytest.raises(VisgraftError, match=r"diverged.*lower --lr"):
            train(photos, tmp_path, "optim.lr=10", "model.options.plain=true")
    assert not (tmp_path / "model.safetensors").exists()
    with pytest.raises(VisgraftError, match=r"cannot use.*diverged at step"):
        visgraft.load(tmp_path, device="cpu", trust_code=True)
