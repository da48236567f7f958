"""A class for each pixel, wherever the maps are kept."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from visgraft.core.errors import DataError
from visgraft.core.rng import scramble, text_digests
from visgraft.core.sample import UNLABELLED, Sample
from visgraft.data.images.images import Images
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Indices, Targets, new_numbers

ClassMap = NDArray[np.int16]
MAX_CLASSES = 2**15 - 1


class MapSource(ABC):
    """Class maps by index, in a numbering of their own. Every method may be called from several threads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> ClassMap:
        """A new array: the map, upright and at its image's size. Raises a `DataError` that names what is wrong."""

    @abstractmethod
    def classes(self, index: int) -> ArrayLike:
        """The numbers in the map, known without reading it. They may repeat and may include `UNLABELLED`."""

    @abstractmethod
    def digest(self, index: int) -> bytes:
        """Never empty. With `classes`, it settles the map. Stored runs hold it, so it never changes for a source."""

    def stamps(self) -> NDArray[np.uint64]:
        """For each map, a number that changes when `digest` does. No run holds it, so it can be cheaper."""
        return text_digests([self.digest(index).decode("latin-1") for index in range(len(self))])

    def paths(self) -> Iterator[str]:
        """The files that the maps are read from, apart from those of the images."""
        return iter(())


class ClassMaps(Targets):
    """A sample has a map of indices into `names`, with `UNLABELLED` where no class is known.

    Args:
        sources: Maps, each source with the index into `names` of each of its numbers.
        chosen: The images, numbered straight through the sources. By default all.
    """

    task = "segment"
    noun = "masks"

    def __init__(
        self,
        sources: Sequence[tuple[MapSource, NDArray[np.int64]]],
        names: Sequence[str],
        chosen: Indices | None = None,
    ) -> None:
        if len(names) > MAX_CLASSES:
            raise DataError(f"masks can have up to {MAX_CLASSES} classes, and these have {len(names)}. Merge some.")
        self.names, self._sources = list(names), list(sources)
        self._firsts = np.cumsum([0, *(len(source) for source, _ in sources)])
        self._chosen = np.arange(self._firsts[-1]) if chosen is None else chosen

    @classmethod
    def of(cls, source: MapSource, names: Sequence[str]) -> Self:
        """From a source whose numbers are indices into `names`."""
        return cls([(source, np.arange(len(names)))], names)

    def __len__(self) -> int:
        return len(self._chosen)

    def class_map(self, index: int) -> ClassMap:
        """The map of an image, which is not decoded."""
        source, numbers, row = self._locate(index)
        return _renumbered(source.read(row), numbers)

    def shown(self, index: int) -> list[int]:
        """The classes in an image's map, ascending. The map is not read."""
        return sorted(set(self._classes(index).tolist()) - {UNLABELLED})

    def rows(self, indices: ArrayLike | None = None) -> None:
        return None

    def attach(self, index: int, sample: Sample, images: Images) -> Sample:
        class_map = self.class_map(index)
        if class_map.shape != sample.image.shape[:2]:
            raise DataError(f"the pixels given for {images.location(index)} are not its own. Decode it at full size.")
        return replace(sample, class_map=class_map)

    def reattach(self, index: int, sample: Sample, images: Images, old_names: Sequence[str]) -> Sample:
        # A user's dataset may give another map with each reading, so that of the sample stays.
        assert sample.class_map is not None
        return replace(sample, class_map=_renumbered(sample.class_map, new_numbers(old_names, self.names)))

    def select(self, indices: Indices) -> Self:
        return type(self)(self._sources, self.names, self._chosen[indices])

    def renamed(self, names: Sequence[str]) -> Self:
        new = np.append(new_numbers(self.names, names), UNLABELLED)
        return type(self)([(source, new[numbers]) for source, numbers in self._sources], names, self._chosen)

    def join(self, others: Sequence[Self]) -> Self:
        parts = [self, *others]
        firsts = np.cumsum([0, *(part._firsts[-1] for part in parts[:-1])])
        chosen = np.concatenate([part._chosen + first for part, first in zip(parts, firsts, strict=True)])
        return type(self)([source for part in parts for source in part._sources], self.names, chosen)

    def counts(self) -> dict[str, int]:
        """The number of images that show each class."""
        return self._as_tags.counts()

    def text(self, index: int) -> str:
        return ", ".join(self.names[number] for number in self.shown(index))

    def image_digest(self, index: int) -> bytes:
        source, _, row = self._locate(index)
        return source.digest(row) + self._classes(index).astype("<i2").tobytes()

    def image_stamps(self) -> NDArray[np.uint64]:
        stamps = np.concatenate([source.stamps() for source, _ in self._sources])[self._chosen]
        return scramble(stamps) ^ text_digests([str(self._classes(index).tolist()) for index in range(len(self))])

    def memberships(self) -> tuple[Indices, NDArray[np.int64]]:
        return self._as_tags.memberships()

    def held_out(self, keys: Iterable[str], fraction: float) -> NDArray[np.bool_]:
        return self._as_tags.held_out(keys, fraction)

    def covering(self, order: ArrayLike) -> NDArray[np.bool_]:
        return self._as_tags.covering(order)

    def paths(self) -> Iterator[str]:
        return (path for source, _ in self._sources for path in source.paths())

    def training_fault(self, images: Images) -> str | None:
        if len(present := self.learnable()) > 1:
            return None
        found = f"only the class {present[0]!r}" if present else "no labelled pixel"
        return f"the masks of {images.source} have {found}. Segmentation needs two classes, counting the background."

    def learnable(self) -> list[str]:
        return list(self.counts())

    def require_names(self, known: Sequence[str], source: str, owner: str) -> None:
        try:
            super().require_names(known, source, owner)
        except DataError as error:
            raise DataError(f"{error} To ignore their pixels, name them in data.unlabelled or --unlabelled.") from None

    @cached_property
    def _as_tags(self) -> Tags:
        shown = [self.shown(index) for index in range(len(self))]
        return Tags([len(each) for each in shown], [number for each in shown for number in each], self.names)

    def _classes(self, index: int) -> ClassMap:
        source, numbers, row = self._locate(index)
        return _renumbered(np.asarray(source.classes(row), np.int16), numbers)

    def _locate(self, index: int) -> tuple[MapSource, NDArray[np.int64], int]:
        position = int(self._chosen[index])
        part = int(self._firsts.searchsorted(position, "right")) - 1
        return *self._sources[part], position - int(self._firsts[part])


def _renumbered(class_map: ClassMap, numbers: NDArray[np.int64]) -> ClassMap:
    if (numbers == np.arange(len(numbers))).all():
        return class_map
    return np.append(numbers, UNLABELLED).astype(np.int16)[class_map]  # -1 takes the last entry.
