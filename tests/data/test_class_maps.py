"""Class maps keep their meaning through every view of a dataset."""

import numpy as np

from visgraft.data.dataset import Paired
from visgraft.data.open import open_dataset
from visgraft.data.targets.class_maps import ClassMaps, MapSource
from visgraft.data.views import Joined, Prefixed, Relabelled, Subset


class Arrays(MapSource):
    def __init__(self, maps):
        self.maps = maps

    def __len__(self):
        return len(self.maps)

    def read(self, index):
        return self.maps[index].copy()

    def classes(self, index):
        return np.unique(self.maps[index])

    def digest(self, index):
        return self.maps[index].tobytes()


def with_maps(maps, names):
    images = open_dataset([(np.zeros((*each.shape, 3), np.uint8), 0) for each in maps])
    return Paired(images, ClassMaps.of(Arrays(maps), names))


def named(class_map, names):
    return np.array([*names, "none"])[class_map].tolist()


def test_every_view_keeps_each_pixel_s_name():
    maps = np.random.default_rng(0).integers(-1, 3, (8, 1, 3)).astype(np.int16)
    first, second, names = ["a", "b", "c"], ["d", "c", "a"], ["c", "a", "d", "b"]
    parts = [Relabelled(with_maps(maps[:4], first), names), Relabelled(with_maps(maps[4:], second), names)]
    order = [7, 0, 5, 2, 4]
    dataset = Subset(Joined([parts[0], Prefixed(parts[1], "x/")], "both"), order)
    expected = [named(maps[index], first if index < 4 else second) for index in order]
    assert dataset.task == "segment"
    assert [named(dataset.class_map(index), names) for index in range(5)] == expected
    assert [named(sample.class_map, names) for sample in dataset] == expected
    counts = {name: sum(name in each[0] for each in expected) for name in names}
    assert dataset.truth.counts() == {name: count for name, count in counts.items() if count}


def test_a_rare_class_stays_in_training():
    maps = np.zeros((20, 2, 2), np.int16)
    maps[:, 0], maps[3, 1], maps[[5, 9], 1, 1] = 1, 2, 3
    dataset = with_maps(maps, "abcd")
    train, val = (open_dataset(dataset, split).truth.counts() for split in ("train", "val"))
    assert (train["c"], train["d"], val["d"]) == (1, 1, 1)
