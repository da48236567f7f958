"""A toy data format with a toy kind of target: a zip file of pictures, each named after its angle."""

import zipfile
from dataclasses import replace

import numpy as np

from visgraft.data.dataset import Paired
from visgraft.data.formats import table
from visgraft.data.formats.format import DataFormat
from visgraft.data.images.images import Images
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


def add_format(monkeypatch):
    def claims(path, options):
        return "images named for their angles" if path.suffix == ".compass" else None

    toy = DataFormat("compass", "a compass archive", claims, open_compass)
    monkeypatch.setattr(table, "FORMATS", [toy, *table.FORMATS])
