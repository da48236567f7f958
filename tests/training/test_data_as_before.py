"""A run goes on reading its data as it began, whatever else the path could be taken for by now."""

import json

import pytest
from image_sets import make_classes, make_files
from training_support import train

import visgraft
from visgraft.core.errors import DataError
from visgraft.data import pack_dataset
from visgraft.data.formats.format import as_read_before
from visgraft.data.open import open_splits


def test_a_new_tie_does_not_stop_a_run_or_its_evaluation(tmp_path):
    data, other, out = make_classes(tmp_path / "data"), make_classes(tmp_path / "other", 2), tmp_path / "run"
    first = train(data, out, "epochs=1")
    assert json.loads((out / "run.json").read_text())["formats"]["train"] == "folder"
    pack_dataset(other, data)
    with pytest.raises(DataError, match="2 ways"):
        visgraft.open_dataset(data)
    assert train(data, out, "epochs=1") == first
    assert visgraft.load(out, trust_code=True).evaluate(data)["accuracy"] == first.metrics["accuracy"]


@pytest.mark.parametrize(
    ("folders", "classes", "count"),
    [
        ("training_set/a training_set/b test_set/a test_set/b", ["test_set", "training_set"], 8),
        ("a/train a/test b/train b/test", ["a", "b"], 8),
        ("bus truck train/steam train/diesel", ["diesel", "steam"], 4),
        (".308 9mm 12ga test", ["12ga", "9mm", "test"], 6),
        ("red_1 Red_1/x blue", ["Red_1", "blue", "red_1"], 6),
    ],
)
def test_version_1_reads_folders_as_the_first_release_did(tmp_path, folders, classes, count):
    make_files(tmp_path, *(f"{folder}/{number}.png" for folder in folders.split() for number in (1, 2)))
    if len(list(tmp_path.glob("*_1"))) == 1:
        pytest.skip("the file system ignores letter case")
    training, validation = open_splits(tmp_path, task="classify", **as_read_before(1, None))
    assert (training.classes, len(training) + len(validation)) == (classes, count)


def test_new_pictures_beside_the_training_folder_are_no_tie_for_its_run(tmp_path):
    make_classes(tmp_path / "train")
    before = [part.labels.tolist() for part in open_splits(tmp_path)]
    with pytest.raises(DataError, match="2 ways"):
        open_splits(make_files(tmp_path, "drawn/1.png"))
    assert [part.labels.tolist() for part in open_splits(tmp_path, **as_read_before(2, "folder"))] == before


def test_a_run_on_several_folders_continues(tmp_path):
    data = [make_classes(tmp_path / "first", 3), make_classes(tmp_path / "second", 3, ["dog", "eel"])]
    first = train(data, tmp_path / "run", "epochs=1")
    assert visgraft.load(tmp_path / "run", trust_code=True).spec.classes == ["cat", "dog", "eel"]
    assert train(data, tmp_path / "run", "epochs=1") == first
