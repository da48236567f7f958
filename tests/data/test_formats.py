"""A new format with a new kind of target needs nothing but its line in the table."""

import zipfile

import pytest
from compass_support import Angles, add_format
from evaluation_support import open_for_evaluation
from image_sets import encode, noise

from visgraft import Loader, open_dataset
from visgraft import augment as A
from visgraft.core.errors import DataError
from visgraft.data import check_data, pack_dataset
from visgraft.data.dataset import Paired
from visgraft.data.open import open_splits
from visgraft.data.screening import fingerprint, screen


@pytest.fixture
def compass(tmp_path, monkeypatch):
    add_format(monkeypatch)
    with zipfile.ZipFile(tmp_path / "a.compass", "w") as archive:
        for angle in range(0, 100, 10):
            archive.writestr(f"{angle}.png", encode(noise(angle)))
    return tmp_path / "a.compass"


def test_it_opens_splits_fingerprints_and_loads(compass):
    train, val = open_splits(compass, task="orient")
    assert (train.task, len(train), len(val)) == ("orient", 8, 2)
    assert val[0].extras == {"angle": int(val[0].key[:-4])} and screen(train) == (train, [])
    again = open_for_evaluation(compass, ["north"], task="orient", split="val")
    assert fingerprint(again) == fingerprint(val) != fingerprint(Paired(val, Angles(val.truth.degrees + 1)))
    batch = next(Loader(train, A.Pipeline([A.Resize((4, 4))]), 8).epoch(0))
    assert batch.labels.tolist() == [[int(key[:-4])] for key in batch.keys]
    assert check_data(compass).splits["all"].classes == {"north": 10}


def test_messages_know_it(compass, tmp_path):
    with pytest.raises(DataError, match=r"does not exist.*a compass archive"):
        open_dataset(tmp_path / "nothing")
    with pytest.raises(DataError, match="its task is orient and cannot be classify"):
        open_dataset(compass, task="classify")
    with pytest.raises(DataError, match="cannot hold the targets of the task orient"):
        pack_dataset(compass, tmp_path / "pack")
