"""What every kind of target offers to the loader, the held-out split, the fingerprint and the checks."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.core.rng import text_digests
from visgraft.core.sample import Sample
from visgraft.data.images.images import Images
from visgraft.data.splits import held_out
from visgraft.data.targets.class_column import respelling

Indices = NDArray[np.intp]
Rows = NDArray[np.int64] | NDArray[np.float32] | NDArray[np.float64]


class Targets(ABC):
    """What is known about each image of a dataset. A new kind needs only the abstract methods.

    Attributes:
        task: The task that this kind of target serves.
        noun: What messages call the targets.
        names: The classes, tags or target columns.
    """

    task: ClassVar[str]
    noun: ClassVar[str] = "targets"
    names: list[str]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, indices: ArrayLike | None = None) -> Rows | None:
        """One row an image, for `Batch.labels`, or None if the targets move with the pixels."""

    @abstractmethod
    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        """The sample with the target of image `index` in its field."""

    @abstractmethod
    def select(self, indices: Indices) -> Self:
        """The targets of the images at `indices`."""

    @abstractmethod
    def renamed(self, names: Sequence[str]) -> Self:
        """The same targets under `names`, which `require_names` has accepted."""

    @abstractmethod
    def join(self, others: Sequence[Self]) -> Self:
        """These targets, then those of `others`, which have the same names."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """How often each name occurs, without those that never do."""

    def reattach(self, index: int, sample: Sample, images: Images, old_names: Sequence[str]) -> Sample:
        """Like `attach`, for a sample that already has its target under `old_names`."""
        return self.attach(index, sample, images)

    def respelt(self, known: Sequence[str]) -> Self:
        """The same targets, with each name that is another spelling of a `known` one spelt as that is."""
        if not (other := respelling(self.names, known)):
            return self
        changed = copy(self)
        changed.names = [other.get(name, name) for name in self.names]
        return changed

    def text(self, index: int) -> str | None:
        """An image's target in a few words, or None if words cannot give it."""
        return None

    def digest(self) -> bytes:
        """What the fingerprint covers of all targets. Stored runs hold it, so it never changes for a kind."""
        rows = self.rows()
        return b"" if rows is None else rows.astype(rows.dtype.newbyteorder("<")).tobytes()

    def image_digest(self, index: int) -> bytes:
        """The same for a target that has to fit its image, so that the two are checked together."""
        return b""

    def image_stamps(self) -> NDArray[np.uint64]:
        """For each image, a number that changes when `image_digest` does. No run holds it, so it can be cheaper."""
        if not len(self) or not self.image_digest(0):
            return np.zeros(len(self), np.uint64)
        return text_digests([self.image_digest(index).decode("latin-1") for index in range(len(self))])

    def strata(self) -> NDArray[np.int64] | None:
        """A group for each image, such that like targets share one, or None if there are no such groups."""
        return None

    def memberships(self) -> tuple[Indices, NDArray[np.int64]]:
        """Pairs of an image and a kind, such as its class. Where groups are held out, each kind gets its share."""
        kinds = self.strata()
        return np.arange(len(self)), np.zeros(len(self), np.int64) if kinds is None else kinds - kinds.min()

    def held_out(self, keys: Iterable[str], fraction: float) -> NDArray[np.bool_]:
        """Mark `fraction` of the images for validation. It depends on no seed or order, and repeats stay together."""
        return held_out(keys, self.strata(), fraction)

    def covering(self, order: ArrayLike) -> NDArray[np.bool_]:
        """True at each position of `order` whose image is the first there to show some class or tag."""
        return np.zeros(np.shape(order), bool)

    def as_task(self, task: str) -> "Targets | None":
        """These targets as another task takes them, or None if it cannot."""
        return None

    def paths(self) -> Iterator[str]:
        """The files that hold the targets, where each image has one of its own."""
        return iter(())

    def notes(self, images: Images) -> list[str]:
        """What the samples leave out or change of the targets as they were written."""
        return []

    def check(self, images: Images) -> None:  # noqa: B027 - most kinds are checked as they are read
        """Raise unless a model can be trained or scored on these targets."""

    def training_fault(self, images: Images) -> str | None:
        """Why nothing can be learnt from these targets, as a message, or None."""
        return None

    def training_notes(self, images: Images) -> list[str]:
        """What a model will not learn from these targets."""
        return []

    def learnable(self) -> list[str]:
        """The names that validation may show when these are the training targets."""
        return self.names

    def require_names(self, known: Sequence[str], source: str, owner: str) -> None:
        """Raise unless these targets can be scored against the names that `owner` knows."""
        if unknown := sorted(self.counts().keys() - set(known)):
            raise DataError(
                f"the validation images of {source} have classes that {owner} lacks: "
                f"{first_few(map(repr, unknown))}.{suggest(unknown[0], known)} "
                f"Rename or remove them; {owner} has {first_few(map(repr, known))}."
            )


def new_numbers(old_names: Sequence[str], names: Sequence[str]) -> NDArray[np.int64]:
    """The index in `names` of each of `old_names`, or -1."""
    positions = {name: position for position, name in enumerate(names)}
    return np.array([positions.get(name, -1) for name in old_names], np.int64)


def named_counts(numbers: NDArray[np.int64], names: Sequence[str]) -> dict[str, int]:
    """How often each name's index occurs in `numbers`, without those that never do."""
    counts: dict[str, int] = {}
    for number, count in zip(*np.unique(numbers, return_counts=True), strict=True):
        counts[names[number]] = counts.get(names[number], 0) + int(count)
    return counts
