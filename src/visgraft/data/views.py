"""Datasets that show the samples of others: a part, several in a row, or under another class list."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.sample import Pixels, Sample
from visgraft.data.dataset import Dataset
from visgraft.data.group_column import join_columns
from visgraft.data.images.survey import Survey


class _View(Dataset):
    @abstractmethod
    def _locate(self, index: int) -> tuple[Dataset, int]:
        """The dataset that holds a sample, and the sample's index there."""

    def with_survey(self, survey: Survey) -> Self:
        twin = super().with_survey(survey)
        if twin is not self:
            twin._pass_on(survey)
        return twin

    @abstractmethod
    def _pass_on(self, survey: Survey) -> None:
        """Give `survey` to the datasets that hold the samples, since they do the decoding."""

    def original(self, index: int) -> object:
        dataset, index = self._locate(index)
        return dataset.original(index)

    def key(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.key(index)

    def encoded(self, index: int) -> bytes:
        dataset, index = self._locate(index)
        return dataset.encoded(index)

    def stamp(self, index: int) -> int | None:
        dataset, index = self._locate(index)
        return dataset.stamp(index)

    def fetch(self, index: int, min_side: int | None) -> Callable[[], Pixels]:
        dataset, index = self._locate(index)
        return dataset.fetch(index, min_side)

    def is_stored(self, index: int) -> bool:
        dataset, index = self._locate(index)
        return dataset.is_stored(index)

    def location(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.location(index)

    def full_name(self, index: int) -> str:
        dataset, index = self._locate(index)
        return dataset.full_name(index)

    def image(self, index: int, min_side: int | None = None) -> Pixels:
        dataset, index = self._locate(index)
        return dataset.image(index, min_side)

    def image_size(self, index: int) -> tuple[int, int]:
        dataset, index = self._locate(index)
        return dataset.image_size(index)

    def sample(self, index: int, image: Pixels) -> Sample:
        dataset, index = self._locate(index)
        return dataset.sample(index, image)

    def __getitem__(self, index: int) -> Sample:
        dataset, index = self._locate(range(len(self))[index])
        return dataset[index]


class _Wrapper(_View):
    """A view of one dataset, which has all its samples unless a subclass says otherwise."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.survey = dataset, dataset.survey
        self.source, self.classes, self.notes = dataset.source, dataset.classes, dataset.notes
        self.format, self.truth, self.runs_code = dataset.format, dataset.truth, dataset.runs_code
        self.groups = dataset.groups

    def __len__(self) -> int:
        return len(self.dataset)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, index

    def paths(self) -> Iterator[str]:
        return self.dataset.paths()

    def _pass_on(self, survey: Survey) -> None:
        self.dataset = self.dataset.with_survey(survey)

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return self.dataset.key_list(self._inner(indices))

    def stamps(self, indices: NDArray[np.intp]) -> NDArray[np.uint64]:
        return self.dataset.stamps(self._inner(indices))

    def _inner(self, indices: NDArray[np.intp] | None) -> NDArray[np.intp]:
        return np.arange(len(self)) if indices is None else indices


class Subset(_Wrapper):
    """The samples of `dataset` at `indices`, or where a boolean mask is True. The class list stays whole."""

    def __init__(self, dataset: Dataset, indices: ArrayLike) -> None:
        super().__init__(dataset)
        chosen = np.asarray(indices)
        self.indices = np.arange(len(dataset))[chosen if chosen.size else []]
        self.truth = None if dataset.truth is None else dataset.truth.select(self.indices)
        self.groups = dataset.groups and dataset.groups.select(self.indices)

    def __len__(self) -> int:
        return len(self.indices)

    def _locate(self, index: int) -> tuple[Dataset, int]:
        return self.dataset, int(self.indices[index])

    def _inner(self, indices: NDArray[np.intp] | None) -> NDArray[np.intp]:
        return self.indices if indices is None else self.indices[indices]


class Joined(_View):
    """Datasets that share a class list, one after another."""

    def __init__(self, parts: Sequence[Dataset], source: str) -> None:
        self._parts = list(parts)
        self._starts = [0, *accumulate(map(len, parts))]
        self.source, self.classes = source, parts[0].classes
        self.format = parts[0].format if len({part.format for part in parts}) == 1 else ""
        self.runs_code = any(part.runs_code for part in parts)
        self.notes = list(dict.fromkeys(note for part in parts for note in part.notes))
        truths = [part.truth for part in parts if part.truth is not None]
        self.truth = truths[0].join(truths[1:]) if len(truths) == len(parts) else None
        self.groups = join_columns([(part.groups, len(part)) for part in parts])
        # Sources that were opened apart get one scale: the first that is given, or else one that suits them all.
        surveys = list(dict.fromkeys(part.survey for part in parts))
        given = surveys if len(surveys) == 1 else [survey for survey in surveys if survey.is_given]
        self.survey = given[0] if given else Survey(self)
        self._pass_on(self.survey)

    def __len__(self) -> int:
        return self._starts[-1]

    def paths(self) -> Iterator[str]:
        return (path for part in self._parts for path in part.paths())

    def _locate(self, index: int) -> tuple[Dataset, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]

    def _pass_on(self, survey: Survey) -> None:
        self._parts = [part.with_survey(survey) for part in self._parts]

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return [key for part, own in self._runs(indices) for key in part.key_list(own)]

    def stamps(self, indices: NDArray[np.intp]) -> NDArray[np.uint64]:
        return np.concatenate([np.zeros(0, np.uint64), *(part.stamps(own) for part, own in self._runs(indices))])

    def _runs(self, indices: NDArray[np.intp] | None) -> Iterator[tuple[Dataset, NDArray[np.intp]]]:
        """Each stretch of `indices` that lies in one part, numbered as there."""
        chosen = np.arange(len(self)) if indices is None else indices
        parts = np.searchsorted(self._starts, chosen, "right") - 1
        for start, end in pairwise([*np.flatnonzero(np.diff(parts, prepend=-1)).tolist(), len(chosen)]):
            yield self._parts[parts[start]], chosen[start:end] - self._starts[parts[start]]


class Relabelled(_Wrapper):
    """`dataset` with its targets under the names `classes`, which `Targets.require_names` accepts."""

    def __init__(self, dataset: Dataset, classes: Sequence[str]) -> None:
        super().__init__(dataset)
        self.classes = list(classes)
        respelt = None if dataset.truth is None else dataset.truth.respelt(classes)
        self._old_names = [] if respelt is None else respelt.names
        self.truth = None if respelt is None else respelt.renamed(classes)

    def sample(self, index: int, image: Pixels) -> Sample:
        return self._relabel(index, self.dataset.sample(index, image))

    def __getitem__(self, index: int) -> Sample:
        return self._relabel(index, self.dataset[index])

    def _relabel(self, index: int, sample: Sample) -> Sample:
        return sample if self.truth is None else self.truth.reattach(index, sample, self, self._old_names)


class Prefixed(_Wrapper):
    """`dataset` with `prefix` before each key, so that they stay distinct among those of other sources."""

    def __init__(self, dataset: Dataset, prefix: str) -> None:
        super().__init__(dataset)
        self._prefix = prefix

    def key(self, index: int) -> str:
        return self._prefix + self.dataset.key(index)

    def key_list(self, indices: NDArray[np.intp] | None = None) -> list[str]:
        return [self._prefix + key for key in super().key_list(indices)]

    def sample(self, index: int, image: Pixels) -> Sample:
        return replace(self.dataset.sample(index, image), key=self.key(index))

    def __getitem__(self, index: int) -> Sample:
        return replace(self.dataset[index], key=self.key(index))
