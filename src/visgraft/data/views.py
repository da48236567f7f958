"""Datasets that show the samples of others: a part, several in a row, or under another class list."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset


class _View(Dataset):
    @abstractmethod
    def _locate(self, index: int) -> tuple[Dataset, int]:
        """The dataset that holds a sample, and the sample's index there."""

    def key(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.key(index)

    def encoded(self, index: int) -> bytes:
        dataset, index = self._locate(index)
        return dataset.encoded(index)

    def stamp(self, index: int) -> int | None:
        dataset, index = self._locate(index)
        return dataset.stamp(index)

    def location(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.location(index)

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        dataset, index = self._locate(index)
        return dataset.image(index, min_side)

    def image_size(self, index: int) -> tuple[int, int]:
        dataset, index = self._locate(index)
        return dataset.image_size(index)

    def annotation(self, index: int) -> Any:
        dataset, index = self._locate(index)
        return dataset.annotation(index)

    def sample(self, index: int, image: Pixels) -> Sample:
        dataset, index = self._locate(index)
        return dataset.sample(index, image)

    def __getitem__(self, index: int) -> Sample:
        dataset, index = self._locate(range(len(self))[index])
        return dataset[index]


class Subset(_View):
    """The samples of `dataset` at `indices`, or where a boolean mask is True. The class list stays whole."""

    def __init__(self, dataset: Dataset, indices: ArrayLike) -> None:
        chosen = np.asarray(indices)
        self.dataset = dataset
        self.indices = np.arange(len(dataset))[chosen if chosen.size else []]
        self.source, self.classes, self.notes = dataset.source, dataset.classes, dataset.notes
        self.labels = None if dataset.labels is None else dataset.labels[self.indices]

    def __len__(self) -> int:
        return len(self.indices)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, int(self.indices[index])


class Joined(_View):
    """Datasets that share a class list, one after another."""

    def __init__(self, parts: Sequence[Dataset], source: str) -> None:
        self._parts = list(parts)
        self._starts = [0, *accumulate(map(len, parts))]
        self.source, self.classes = source, parts[0].classes
        self.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        labels = [part.labels for part in parts if part.labels is not None]
        self.labels = np.concatenate(labels) if len(labels) == len(parts) else None

    def __len__(self) -> int:
        return self._starts[-1]

    def _locate(self, index: int) -> tuple[Dataset, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


class Relabelled(_View):
    """`dataset` with its labels pointing into `classes`, which must name every class that has a sample."""

    def __init__(self, dataset: Dataset, classes: Sequence[str]) -> None:
        positions = {name: position for position, name in enumerate(classes)}
        self._new_labels = np.array([positions.get(name, -1) for name in dataset.classes], np.int64)
        self.dataset = dataset
        self.source, self.classes, self.notes = dataset.source, list(classes), dataset.notes
        self.labels = None if dataset.labels is None else self._new_labels[dataset.labels]

    def __len__(self) -> int:
        return len(self.dataset)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, index

    def annotation(self, index: int) -> Any:
        return self._with_new_box_labels(self.dataset.annotation(index))

    def sample(self, index: int, image: Pixels) -> Sample:
        return self._relabel(index, self.dataset.sample(index, image))

    def __getitem__(self, index: int) -> Sample:
        return self._relabel(index, self.dataset[index])

    def _relabel(self, index: int, sample: Sample) -> Sample:
        label = None if self.labels is None else int(self.labels[index])
        return replace(self._with_new_box_labels(sample), label=label)

    def _with_new_box_labels(self, item: Any) -> Any:
        if item is None or item.box_labels is None:
            return item
        return replace(item, box_labels=self._new_labels[item.box_labels])
