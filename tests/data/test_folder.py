import pickle
import unicodedata

import numpy as np
import pytest
from image_sets import contents, make_files, pixels_of

from visgraft.core.errors import DataError
from visgraft.data.formats.folder.dataset import open_folder_splits
from visgraft.data.formats.format import DataOptions


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Train", "VALID"), ("training", "Validation")])
def test_splits_share_one_class_list_though_val_lacks_a_class(tmp_path, train, val):
    make_files(tmp_path, f"{train}/dog/x/1.png", f"{train}/cat/1.png", f"{val}/dog/2.jpg")
    splits = open_folder_splits(tmp_path)
    assert contents(splits["train"]) == [(f"{train}/cat/1.png", "cat"), (f"{train}/dog/x/1.png", "dog")]
    assert splits["val"].classes == ["cat", "dog"]
    sample = pickle.loads(pickle.dumps(splits["val"]))[-1]
    assert (sample.key, sample.label) == (f"{val}/dog/2.jpg", 1)
    np.testing.assert_array_equal(sample.image, pixels_of(sample.key))


def test_a_train_among_vehicles_is_a_class(tmp_path):
    splits = open_folder_splits(make_files(tmp_path, "bus/1.png", "train/1.png", "train/steam/2.png"))
    assert contents(splits[None]) == [("bus/1.png", "bus"), ("train/1.png", "train"), ("train/steam/2.png", "train")]
    assert "train is taken for a class" in splits[None].notes[0]
    (tmp_path / "train/1.png").unlink()
    assert open_folder_splits(tmp_path)[None].classes == ["bus", "train"]
    assert open_folder_splits(tmp_path, DataOptions(version=1))["train"].classes == ["steam"]


def test_what_is_left_out_is_noted(tmp_path):
    make_files(tmp_path, "train/a/1.png", "train/b/1.png", "train/loose.png", "extra/c/1.png", "test/1.png")
    (tmp_path / "train/empty").mkdir()
    (tmp_path / "train/a/film.mp4").write_text("not an image")
    (tmp_path / "LICENSE").write_text("no cause for a note")
    splits = open_folder_splits(tmp_path)
    assert splits["train"].classes == ["a", "b"] and len(splits["train"]) == 2
    assert splits["test"].labels is None
    assert [note.rpartition(": ")[2] for note in splits["train"].notes] == [
        "extra/c/1.png, train/loose.png.",
        "train/a/film.mp4.",
        "train/empty.",
    ]


def test_an_accent_spelt_in_two_ways_is_one_class(tmp_path):
    make_files(tmp_path, "train/café/1.png", unicodedata.normalize("NFD", "val/café/1.png"))
    assert open_folder_splits(tmp_path)["val"].classes == ["café"]


def test_an_empty_folder_and_two_validation_folders_are_refused(tmp_path):
    with pytest.raises(DataError, match="holds no images"):
        open_folder_splits(tmp_path)
    with pytest.raises(DataError, match="two val splits, val and valid"):
        open_folder_splits(make_files(tmp_path, "train/a/1.png", "val/a/1.png", "valid/a/1.png"))


def test_files_are_still_found_after_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(make_files(tmp_path, "set/a/1.png"))
    dataset = open_folder_splits((tmp_path / "set").relative_to(tmp_path))[None]
    monkeypatch.chdir(tmp_path / "set")
    np.testing.assert_array_equal(dataset[0].image, pixels_of("set/a/1.png"))
