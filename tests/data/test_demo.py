import shutil

import numpy as np
import pytest
from image_sets import make_classes

from visgraft.core.errors import WriteError
from visgraft.data.formats.demo import CLASSES, demo_folder
from visgraft.data.open import open_dataset, open_splits
from visgraft.data.screening import fingerprint


def test_the_demo_is_drawn_once_says_so_and_mends_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    train, val = open_splits("demo")
    folder = demo_folder()
    assert "drawn by visgraft" in caplog.text and str(folder) in caplog.text
    assert train.classes == list(CLASSES) and train[0].image.shape == (96, 96, 3)
    assert np.bincount(train.labels).tolist() == [64] * 5 and np.bincount(val.labels).tolist() == [16] * 5
    expected, stamp = fingerprint(val), train.stamp(0)
    shutil.rmtree(folder / "val")
    train, val = open_splits("demo")
    assert (fingerprint(val), train.stamp(0)) == (expected, stamp)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_folder_called_demo_comes_first(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_classes(tmp_path / "demo")
    assert open_dataset("demo").classes == ["cat", "dog"]


def test_a_cache_that_cannot_be_written_is_reported(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VISGRAFT_CACHE", str(tmp_path / "file"))
    with pytest.raises(WriteError, match="VISGRAFT_CACHE"):
        demo_folder()
