"""One class an image."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.sample import Sample
from visgraft.data.images.images import Images
from visgraft.data.targets.class_column import class_numbers
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Indices, Targets, named_counts, new_numbers


class ClassLabels(Targets):
    """`labels` holds each image's index into `names`."""

    task = "classify"
    noun = "one class an image"

    def __init__(self, labels: ArrayLike, names: Sequence[str]) -> None:
        self.labels, self.names = np.asarray(labels, np.int64), list(names)

    @classmethod
    def from_names(cls, each: Sequence[str], names: Sequence[str]) -> Self:
        """From the name of each image's class."""
        return cls(class_numbers(each, names), names)

    def __len__(self) -> int:
        return len(self.labels)

    def rows(self, indices: ArrayLike | None = None) -> NDArray[np.int64]:
        """int64 (count,)."""
        return self.labels.copy() if indices is None else self.labels[np.asarray(indices, np.intp)]

    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        return replace(sample, label=int(self.labels[index]))

    def select(self, indices: Indices) -> Self:
        return type(self)(self.labels[indices], self.names)

    def renamed(self, names: Sequence[str]) -> Self:
        return type(self)(new_numbers(self.names, names)[self.labels], names)

    def join(self, others: Sequence[Self]) -> Self:
        return type(self)(np.concatenate([part.labels for part in (self, *others)]), self.names)

    def counts(self) -> dict[str, int]:
        return named_counts(self.labels, self.names)

    def text(self, index: int) -> str:
        return self.names[self.labels[index]]

    def strata(self) -> NDArray[np.int64]:
        return self.labels

    def covering(self, order: ArrayLike) -> NDArray[np.bool_]:
        firsts = super().covering(order)
        firsts[np.unique(self.rows(order), return_index=True)[1]] = True
        return firsts

    def as_task(self, task: str) -> Targets | None:
        return Tags(np.ones(len(self), np.int64), self.labels, self.names) if task == Tags.task else None

    def training_fault(self, images: Images) -> str | None:
        if len(present := self.learnable()) > 1:
            return None
        return f"{images.source} has only one class to train on, {present[0]!r}. A classifier needs two or more."

    def learnable(self) -> list[str]:
        # A detector may well see a rare class only in validation; a classifier could never be right about it.
        return list(self.counts())
