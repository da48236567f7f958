"""What a shard offers, and the images of several in a row."""

from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from copy import copy
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from visgraft.data.archives.ranges import FileRanges
from visgraft.data.images.images import Images


class Shard(Images):
    """One file of images, with columns that have a cell for each.

    Attributes:
        columns: The name of each column, with the class names that the file declares for it, if any.
            The fields of a nested column are columns of their own, such as "objects.bbox".
        other_images: The names of the further images that a sample has, such as a mask.
        notes: What it leaves out, as sentences.
    """

    columns: dict[str, list[str] | None]
    other_images: list[str]
    notes: Sequence[str] = ()

    def __init__(self, path: Path) -> None:
        self.path, self.source, self.ranges = path, str(path), FileRanges(path)
        self.set_keys([])

    def set_keys(self, keys: Sequence[str]) -> None:
        # One string and an array, since a forked worker would slowly copy a list of strings.
        self._keys, self._ends = "".join(keys), array("q", accumulate(map(len, keys), initial=0))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def key(self, index: int) -> str:
        return self._keys[self._ends[index] : self._ends[index + 1]]

    def stamp(self, index: int) -> int:
        return hash((*self.ranges.state, index)) & (2**63 - 1)

    @abstractmethod
    def other_image(self, name: str, index: int) -> bytes | None:
        """The bytes of one of `other_images`, or None if the sample lacks it."""

    @abstractmethod
    def cells(self, column: str, limit: int | None = None) -> list[object]:
        """A column's cells, or its first `limit`. Declared classes come as names, and what it lacks as None."""


class ShardImages(Images):
    """The images of `shards`, one after another. A key starts with its shard's path, from `root` if there is one."""

    def __init__(self, source: Path, root: Path | None, shards: Sequence[Shard]) -> None:
        self.source, self.shards = str(source), list(shards)
        self._names = [shard.path.relative_to(root).as_posix() if root else str(shard.path) for shard in shards]
        self._starts = [0, *accumulate(map(len, shards))]
        self._chosen = np.arange(self._starts[-1])

    def __len__(self) -> int:
        return len(self._chosen)

    def select(self, indices: NDArray[np.intp]) -> Self:
        part = copy(self)
        part._chosen = self._chosen[indices]
        return part

    def key(self, index: int) -> str:
        number, row = self._locate(index)
        return f"{self._names[number]}/{self.shards[number].key(row)}"

    def encoded(self, index: int) -> bytes:
        number, row = self._locate(index)
        return self.shards[number].encoded(row)

    def stamp(self, index: int) -> int:
        number, row = self._locate(index)
        return self.shards[number].stamp(row)

    def location(self, index: int) -> str:
        number, row = self._locate(index)
        return self.shards[number].location(row)

    def full_name(self, index: int) -> str:
        number, row = self._locate(index)
        return f"{self.shards[number].path}/{self.shards[number].key(row)}"

    def place(self, index: int) -> tuple[Shard, int]:
        number, row = self._locate(index)
        return self.shards[number], row

    def cells(self, column: str) -> list[object]:
        """A column of all shards."""
        return [cell for shard in self.shards for cell in shard.cells(column)]

    def declared(self, column: str) -> list[str]:
        """The class names that any shard declares for a column, in their order."""
        return list(dict.fromkeys(name for shard in self.shards for name in shard.columns.get(column) or ()))

    def _locate(self, index: int) -> tuple[int, int]:
        position = self._chosen.item(index)
        number = bisect_right(self._starts, position) - 1
        return number, position - self._starts[number]


def distinct_names(names: Sequence[str]) -> list[str]:
    """Classes that share a name, as ImageNet's two cranes do, are told apart by their numbers."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({number})" for number, name in enumerate(names)]
