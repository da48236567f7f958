"""The image, label and hw files of a TSV dataset, joined by row number."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, islice

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.archives.path import ArchivePath
from visgraft.data.formats.tsv.file import ArchivedTsvFile, KeyMismatchError, TsvFile
from visgraft.data.formats.tsv.layout import TsvLayout, read_linelist
from visgraft.data.images.images import Images

# Three files a shard and three splits stay well inside the usual limit of 1024 open files.
_SHARDS_KEPT_OPEN = 16
# Every key is compared when its image is read. Comparing some at the start finds most faults before any work.
_KEYS_COMPARED_EARLY = 2000


class TsvRows(Images):
    """The rows that a layout selects, across its shards."""

    def __init__(self, layout: TsvLayout) -> None:
        self.source, self.stated_rules = str(layout.source), layout.pixel_rules
        keep_open = len(layout.images) <= _SHARDS_KEPT_OPEN
        self.images, self.labels, self.sizes = (
            [
                ArchivedTsvFile(path) if isinstance(path, ArchivePath) else TsvFile(path, keep_open=keep_open)
                for path in paths
            ]
            for paths in (layout.images, layout.labels, layout.sizes)
        )
        self._counts = [_filled_rows(file) for file in self.images]
        self._firsts = [0, *accumulate(self._counts)]
        self._keys = self.labels or self.sizes or self.images
        for files in filter(None, (self.labels, self.sizes)):
            for images, other, count in zip(self.images, files, self._counts, strict=True):
                _check_in_step(images, other, count, max(_KEYS_COMPARED_EARLY // len(files), 2))
        self._chosen: NDArray[np.int64] | None = None
        if layout.linelist:
            chosen = read_linelist(layout.linelist, self._counts, layout.composite)
            self._chosen = None if np.array_equal(chosen, np.arange(self._firsts[-1])) else chosen
        if not len(self):
            raise DataError(f"{self.source} has no rows. Give a dataset with at least one image.")

    def __len__(self) -> int:
        return self._firsts[-1] if self._chosen is None else len(self._chosen)

    def key(self, index: int) -> str:
        shard, row = self._locate(index)
        return self._keys[shard].head(row)[0]

    def encoded(self, index: int) -> bytes:
        shard, row = self._locate(index)
        images, keys = self.images[shard], self._keys[shard]
        try:
            return images.decode(row, key=None if keys is images else keys.head(row)[0])
        except KeyMismatchError:
            raise _out_of_step(images, keys, row) from None

    def cell_before_image(self, index: int) -> str:
        """The second of the three cells of an image's row. Empty if the row has others."""
        shard, row = self._locate(index)
        return cells[1] if len(cells := self.images[shard][row]) == 3 else ""

    def stamp(self, index: int) -> int:
        shard, row = self._locate(index)
        return self.images[shard].stamp(row)

    def location(self, index: int) -> str:
        shard, row = self._locate(index)
        return self.images[shard].place(row)

    def paths(self) -> Iterator[str]:
        yield self.source
        yield from (file.path for file in (*self.images, *self.labels, *self.sizes))

    def place(self, files: list[TsvFile], index: int) -> str:
        """The file among `files`, and the row in it, of a sample."""
        shard, row = self._locate(index)
        return files[shard].place(row)

    def label_files(self) -> list[TsvFile]:
        """The files with labels in their second column: the label files, or image files of three columns."""
        if self.labels:
            return self.labels
        rows = (self.images[shard][row] for shard, row in map(self._locate, range(min(len(self), 3))))
        return self.images if any(sum(map(bool, cells[1:])) > 1 for cells in rows) else []

    def second_cells(self, files: list[TsvFile]) -> Iterator[tuple[str, str]]:
        """The key and the second cell of each sample's row in `files`."""
        if self._chosen is None and files is not self.images:
            rows = (row for file, count in zip(files, self._counts, strict=True) for row in islice(file, count))
        else:
            rows = (files[shard].head(row, 2) for shard, row in map(self._locate, range(len(self))))
        for index, cells in enumerate(rows):
            # Without its label, the second cell of an image row is the image.
            if len(cells) < 2 or (files is self.images and self._is_pair(index, cells[1])):
                raise DataError(f"{self.place(files, index)} is short: a cell is missing. Mend or remove the row.")
            yield cells[0], cells[1]

    def size_cells(self) -> Iterator[str]:
        """The hw cell of each sample, after a check of its key."""
        for index, (key, cell) in enumerate(self.second_cells(self.sizes)):
            if key != self.key(index):
                shard, row = self._locate(index)
                raise _out_of_step(self._keys[shard], self.sizes[shard], row)
            yield cell

    def _is_pair(self, index: int, second: str) -> bool:
        if len(second) < 32 or second.startswith(("[", "{")):
            return False
        shard, row = self._locate(index)
        return len(self.images[shard][row]) == 2

    def _locate(self, index: int) -> tuple[int, int]:
        row = range(self._firsts[-1])[index] if self._chosen is None else self._chosen.item(index)
        shard = bisect_right(self._firsts, row) - 1
        return shard, row - self._firsts[shard]


def _filled_rows(file: TsvFile) -> int:
    """The number of rows, without the blank lines that editors leave at the end."""
    count = len(file)
    while count and not file.head(count - 1)[0] and not any(file[count - 1]):
        count -= 1
    return count


def _check_in_step(images: TsvFile, other: TsvFile, count: int, tries: int) -> None:
    def differs(row: int) -> bool:
        return images.head(row)[0] != other.head(row)[0]

    other_count = _filled_rows(other)
    shared = min(count, other_count)
    good = -1
    for row in np.linspace(0, shared - 1, min(tries, shared)).round().astype(int).tolist():
        if differs(row):
            raise _out_of_step(images, other, next(filter(differs, range(good + 1, row + 1))))
        good = row
    if count != other_count:
        longer = images if count > other_count else other
        raise DataError(
            f"{images.path} has {count} rows, but {other.path} has {other_count}: {longer.place(shared)}, with the key "
            f"{longer.head(shared)[0][:200]!r}, has no partner. The files join by row number; write them together."
        )


def _out_of_step(first: TsvFile, second: TsvFile, row: int) -> DataError:
    for file in (first, second):
        if not any(cells := file[row]) or len(cells) == 1:
            cause = "is short: it has no tab. Separate its cells with tabs" if any(cells) else "is blank. Remove it"
            return DataError(f"{file.place(row)} {cause}.")
    return DataError(
        f"the keys are out of step: {first.place(row)} has {first.head(row)[0][:200]!r}, but {second.place(row)} has "
        f"{second.head(row)[0][:200]!r}. The files join by row number; give them the same keys in the same order."
    )
