"""A new format with a new kind of target needs nothing but its line in the table."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest
from image_sets import encode, noise

from visgraft import Loader, open_dataset
from visgraft import augment as A
from visgraft.core.errors import DataError
from visgraft.data import check_data, pack_dataset
from visgraft.data.dataset import Paired
from visgraft.data.formats import table
from visgraft.data.formats.format import DataFormat
from visgraft.data.images.images import Images
from visgraft.data.open import open_for_evaluation, open_splits
from visgraft.data.screening import fingerprint, screen
from visgraft.data.targets.targets import Targets


class Members(Images):
    def __init__(self, path):
        self.source = str(path)
        with zipfile.ZipFile(path) as archive:
            self.members = [(name, archive.read(name)) for name in archive.namelist()]

    def __len__(self):
        return len(self.members)

    def key(self, index):
        return self.members[index][0]

    def encoded(self, index):
        return self.members[index][1]

    def stamp(self, index):
        return None


class Angles(Targets):
    task = "orient"

    def __init__(self, degrees, names=("north",)):
        self.degrees, self.names = np.asarray(degrees, float), list(names)

    def __len__(self):
        return len(self.degrees)

    def rows(self, indices=None):
        return self.degrees[slice(None) if indices is None else indices, None]

    def attach(self, index, sample, images):
        return replace(sample, extras={"angle": self.degrees[index]})

    def select(self, indices):
        return Angles(self.degrees[indices], self.names)

    def renamed(self, names):
        return Angles(self.degrees, names)

    def join(self, others):
        return Angles(np.concatenate([part.degrees for part in (self, *others)]), self.names)

    def counts(self):
        return {self.names[0]: len(self)}


def open_compass(path, options):
    images = Members(path)
    return {None: Paired(images, Angles([int(images.key(index)[:-4]) for index in range(len(images))]))}


@pytest.fixture
def compass(tmp_path, monkeypatch):
    toy = DataFormat("a compass archive", lambda path, options: path.suffix == ".compass", open_compass)
    monkeypatch.setattr(table, "FORMATS", [toy, *table.FORMATS])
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
