"""A score never includes the images that a run was trained on."""

import json
import shutil
from dataclasses import replace

import pytest
from PIL import Image
from pin_support import DETECTOR, FIXTURES
from training_support import draw_photos, train, train_until

import visgraft
from visgraft.core.errors import DataError
from visgraft.data import pack_dataset
from visgraft.inference.held_out import evaluation_data


def scored(run, data, split=None):
    """A run that has lost its list of images stands for one of version 1, whose model knows none either."""
    spec = visgraft.load(run, device="cpu", trust_code=True).spec
    spec = spec if (run / "images.npz").exists() else replace(spec, trained_on=None)
    dataset, _ = evaluation_data(data, spec, run, split, None, {})
    return dataset.key_list()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("held_out")
    (draw_photos(home / "data", 8) / "red/junk.jpg").write_text("no image")
    return home, train(home / "data", home / "run", "data.on_error=skip", "epochs=1").metrics


@pytest.fixture
def copy(finished, tmp_path):
    """A run, its data in the place where it was trained, and the keys that it held out."""
    run, data = (shutil.copytree(finished[0] / name, tmp_path / name) for name in ("run", "data"))
    record = json.loads((run / "run.json").read_text())
    record["settings"]["data"]["path"] = str(data)
    (run / "run.json").write_text(json.dumps(record))
    return run, data, set(visgraft.open_dataset(data, "val").key_list()) - {"red/junk.jpg"}


def sound(keys):
    return set(keys) - {"red/junk.jpg"}


@pytest.mark.parametrize("has_list", [True, False])
def test_moved_data_with_a_skipped_image_gives_the_runs_own_score(finished, copy, has_list):
    run, data, held = copy
    if not has_list:
        (run / "images.npz").unlink()
    metrics = visgraft.load(run, device="cpu", trust_code=True).evaluate(data.rename(data.with_name("moved")))
    assert metrics == finished[1] and metrics["count"] == len(held)


@pytest.mark.parametrize("name", ["data", "moved"])
@pytest.mark.parametrize("split", [None, "val"])
def test_photos_that_are_added_removed_edited_and_renamed_bring_no_training_image(copy, tmp_path, name, split):
    run, data, held = copy
    data = data.rename(tmp_path / name)
    trained = sorted(sound(visgraft.open_dataset(data).key_list()) - held)
    for key in [key for key in held if key.startswith("blue")]:  # Dividing again would now hold out others.
        (data / key).unlink()
        held.remove(key)
    shutil.copy(draw_photos(tmp_path / "new", 1, seed=9) / "red/0.png", data / "red/new.png")
    Image.open(data / trained[0]).rotate(5).save(data / trained[0])
    (data / trained[1]).rename(data / "green/renamed.png")
    assert sound(scored(run, data, split)) == held | {"red/new.png"}
    assert set(scored(run, data, "train")) == {*trained, "green/renamed.png"} - {trained[1]}


def test_training_images_are_left_out_of_other_data(copy, tmp_path, caplog):
    run, data, held = copy
    other, key = draw_photos(tmp_path / "other/test", 5, seed=3), min(set(scored(run, data, "train")))
    shutil.copy(data / key, other / "red/leak.png")
    assert len(keys := scored(run, other.parent)) == 15 and "test/red/leak.png" not in keys
    assert "copies or groups: test/red/leak.png" in caplog.text
    (tmp_path / "wrapped").mkdir()
    data.rename(tmp_path / "wrapped/train")
    assert {key.removeprefix("train/") for key in scored(run, tmp_path / "wrapped")} - {"red/junk.jpg"} == held


@pytest.mark.parametrize("has_list", [True, False])
def test_nothing_but_training_images_is_refused(tmp_path, has_list):
    data, val = draw_photos(tmp_path / "data", 3), draw_photos(tmp_path / "val", 2, seed=1)
    run = train(data, tmp_path / "run", "epochs=1", val=val).folder
    if not has_list:
        (run / "images.npz").unlink()
    with pytest.raises(DataError, match=r"trained on.*--split train"):
        scored(run, data)
    assert len(scored(run, val)) == 6 and len(scored(run, data, "train")) == (9 if has_list else 6)


def test_without_a_list_changed_data_is_not_divided_again_unasked(copy):
    run, data, held = copy
    (run / "images.npz").unlink()
    (data / min(held)).unlink()
    (data / max(sound(scored(run, data, "train")))).unlink()
    with pytest.raises(DataError, match=r"has changed since the run.*--split val"):
        scored(run, data)
    assert scored(run, data, "val")


def test_a_detectors_moved_data_keeps_its_sides_when_an_image_is_dropped(tmp_path):
    data = shutil.copytree(FIXTURES / "data_v1", tmp_path / "data")
    config = {"model": DETECTOR | {"pretrained": False}, "image_size": 16, "epochs": 1, "device": "cpu"}
    run = visgraft.train(
        data / "coco.json", out=tmp_path / "run", config=config | {"data": {"val_fraction": 0.4}}
    ).folder
    gone, *held = scored(run, data / "coco.json")
    path = data.rename(tmp_path / "moved") / "coco.json"
    document = json.loads(path.read_text())
    (number,) = (each["id"] for each in document["images"] if each["file_name"] == gone)
    document["images"] = [each for each in document["images"] if each["id"] != number]
    document["annotations"] = [each for each in document["annotations"] if each["image_id"] != number]
    path.write_text(json.dumps(document))
    assert scored(run, path) == held and held
    pack_dataset(path, tmp_path / "pack", max_side=8)
    assert scored(run, tmp_path / "pack") == held


def test_training_images_in_the_validation_data_are_counted_and_left_out(tmp_path, caplog):
    data, val = draw_photos(tmp_path / "data", 3), draw_photos(tmp_path / "val", 2, seed=1)
    shutil.copy(data / "red/0.png", val / "red/twin.png")
    run = train(data, tmp_path / "run", "epochs=1", val=val).folder
    assert len(scored(run, val)) == len(scored(run, shutil.copytree(val, tmp_path / "moved"))) == 6
    assert "1 of the 7 validation images are training images too" in caplog.text
    assert caplog.text.count("copies or groups: red/twin.png") == 2
    shutil.copy(data / "red/0.png", (other := draw_photos(tmp_path / "other", 1, seed=2)) / "red/twin.png")
    assert len(scored(run, other)) == 3
    with pytest.raises(DataError, match="trained on all 9"):
        scored(run, data)


def test_a_shrunk_pack_is_known_and_another_with_the_same_names_is_not(copy, tmp_path):
    run, data, held = copy
    (data / "red/junk.jpg").unlink()
    pack_dataset(data, tmp_path / "pack", max_side=12)
    assert set(scored(run, tmp_path / "pack")) == held
    assert set(scored(run, shutil.make_archive(tmp_path / "zipped", "zip", tmp_path / "pack"))) == held
    pack_dataset(draw_photos(tmp_path / "other", 8, seed=5), tmp_path / "pack", max_side=12)
    assert len(scored(run, tmp_path / "pack")) == 24
    pack_dataset(data, tmp_path / "pack")
    assert not list((tmp_path / "pack").glob("*.originals"))


def test_a_run_from_a_runs_folder_knows_its_images_and_goes_on_without_it(copy, tmp_path, monkeypatch):
    _, data, held = copy
    monkeypatch.chdir(tmp_path)
    words = draw_photos(tmp_path / "new", 7, seed=4), tmp_path / "next", "model.name=run", "model.pretrained=true"
    train_until(2, *words, "checkpoint.every_steps=1", trust_code=True)
    shutil.rmtree("run")
    assert sound(scored(train(*words, trust_code=True).folder, data)) == held


def test_a_damaged_list_is_said_aloud(copy, caplog):
    run, data, _ = copy
    (run / "images.npz").write_bytes(b"PK")
    scored(run, data)
    assert "images.npz is damaged" in caplog.text
