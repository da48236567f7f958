"""Any number of classes an image."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.core.sample import Sample
from visgraft.data.images.images import Images
from visgraft.data.splits import held_out_by_tags
from visgraft.data.targets.class_column import class_numbers
from visgraft.data.targets.targets import Indices, Targets, named_counts, new_numbers


class Tags(Targets):
    """Only the tags that images have are stored, so thousands of names cost nothing.

    Args:
        lengths: How many tags each image has.
        tags: Indices into `names`: those of the first image, then those of the second, and so on.
    """

    task = "multilabel"
    noun = "tags"

    def __init__(self, lengths: ArrayLike, tags: ArrayLike, names: Sequence[str]) -> None:
        self.names = list(names)
        count, width = np.size(lengths), max(len(names), 1)
        owners = np.repeat(np.arange(count), np.asarray(lengths, np.int64))
        # Sorted and distinct, so that the way in which they were written leaves no trace.
        owners, self._tags = np.divmod(np.unique(owners * width + np.asarray(tags, np.int64)), width)
        self._starts = np.searchsorted(owners, np.arange(count + 1))

    @classmethod
    def from_names(cls, each: Sequence[Sequence[str]], names: Sequence[str]) -> Self:
        """From the names of each image's tags."""
        return cls([len(tags) for tags in each], class_numbers(list(chain.from_iterable(each)), names), names)

    def __len__(self) -> int:
        return len(self._starts) - 1

    def of(self, index: int) -> list[int]:
        """One image's tags, ascending."""
        index = range(len(self))[index]
        return self._tags[self._starts[index] : self._starts[index + 1]].tolist()

    def rows(self, indices: ArrayLike | None = None) -> NDArray[np.float32]:
        """float32 (count, names) of 0 and 1."""
        lengths, tags = self._gather(indices)
        rows = np.zeros((len(lengths), len(self.names)), np.float32)
        rows[np.repeat(np.arange(len(lengths)), lengths), tags] = 1
        return rows

    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        return replace(sample, tags=self.of(index))

    def select(self, indices: Indices) -> Self:
        return type(self)(*self._gather(indices), self.names)

    def renamed(self, names: Sequence[str]) -> Self:
        return type(self)(np.diff(self._starts), new_numbers(self.names, names)[self._tags], names)

    def join(self, others: Sequence[Self]) -> Self:
        lengths, tags = zip(*(part._gather(None) for part in (self, *others)), strict=True)
        return type(self)(np.concatenate(lengths), np.concatenate(tags), self.names)

    def counts(self) -> dict[str, int]:
        return named_counts(self._tags, self.names)

    def text(self, index: int) -> str:
        return "; ".join(self.names[tag] for tag in self.of(index))

    def digest(self) -> bytes:
        return b"tags" + np.concatenate([self._starts, self._tags]).astype("<i8").tobytes()

    def strata(self) -> NDArray[np.int64]:
        """Each image's rarest tag, or -1."""
        by_rarity = np.argsort(np.bincount(self._tags, minlength=len(self.names)), kind="stable")
        rarest = np.full(len(self), len(self.names))
        np.minimum.at(rarest, np.repeat(np.arange(len(self)), np.diff(self._starts)), by_rarity.argsort()[self._tags])
        return np.append(by_rarity, -1)[rarest]

    def memberships(self) -> tuple[Indices, NDArray[np.int64]]:
        return np.repeat(np.arange(len(self)), np.diff(self._starts)), self._tags

    def held_out(self, keys: Iterable[str], fraction: float) -> NDArray[np.bool_]:
        return held_out_by_tags(keys, *self.renamed(sorted(self.names))._gather(None), fraction)

    def covering(self, order: ArrayLike) -> NDArray[np.bool_]:
        lengths, tags = self._gather(order)
        firsts = super().covering(order)
        firsts[np.repeat(np.arange(len(lengths)), lengths)[np.unique(tags, return_index=True)[1]]] = True
        return firsts

    def check(self, images: Images) -> None:
        if not len(self._tags):
            raise DataError(
                f"none of these {len(self)} images of {images.source} has a tag. Tag some, or use other images."
            )

    def training_fault(self, images: Images) -> str | None:
        if any(count < len(self) for count in self.counts().values()):
            return None
        same = f"the same tags, {self.text(0)!r:.200}" if len(self._tags) else "no tag"
        return f"every training image of {images.source} has {same}. A tag is learnt from images with and without it."

    def training_notes(self, images: Images) -> list[str]:
        counts = self.counts()
        constant = {
            "no": [name for name in self.names if name not in counts],
            "every": [name for name, count in counts.items() if count == len(self)],
        }
        return [
            f"{images.source}: these tags are on {which} training image, so they cannot be learnt: "
            f"{first_few(map(repr, names))}."
            for which, names in constant.items()
            if names
        ]

    def _gather(self, indices: ArrayLike | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The `lengths` and `tags` of some images."""
        if indices is None:
            return np.diff(self._starts), self._tags
        chosen = np.asarray(indices, np.intp)
        starts = self._starts[:-1][chosen]
        lengths = self._starts[1:][chosen] - starts
        return lengths, self._tags[np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())]
