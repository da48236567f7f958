"""Random access to the rows of a TSV file."""

import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from io import FileIO
from operator import index as as_integer
from pathlib import Path
from typing import Any, Self

import numpy as np
import pybase64

from visgraft.core.errors import DataError
from visgraft.core.files import PathLike
from visgraft.data.archives.archive import file_state
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.tsv.lineidx import open_tsv, read_at
from visgraft.data.formats.tsv.lineidx_check import is_whole_row, load_offsets, scanned_offsets

MAX_ROW_BYTES = 2**31 - 2**16

_HEAD_BYTES = 512
_BLOCK_BYTES = 2**20


class TsvFile:
    """The rows of a TSV file: `len(rows)`, and `rows[i]`, a list of stripped cells.

    Threads and forked processes can share one object, and it can be pickled. A missing or wrong line index is
    rebuilt. Messages count rows from 1, as editors do.

    Args:
        path: The file.
        keep_open: False opens the file for each read, for more shards than a process may hold open.
    """

    _file: FileIO | None = None

    def __init__(self, path: PathLike, *, keep_open: bool = True) -> None:
        self.path = os.fspath(path)
        self._absolute = os.path.abspath(self.path)  # noqa: PTH100 - resolving links would move the index
        self._file = open_tsv(self._absolute)
        status = os.fstat(self._file.fileno())
        self._offsets = load_offsets(self._file, status)
        self._state = file_state(status)
        if not keep_open:
            self.close()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> list[str]:
        row, start = self._row(index)
        return self._cells(row[start:], index)

    def __iter__(self) -> Iterator[list[str]]:
        index = 0
        while index < len(self):
            start = int(self._offsets[index])
            stop = int(self._offsets.searchsorted(start + _BLOCK_BYTES, "right")) - 1
            block = self._read(start, int(self._offsets[stop]) - start) if index and stop > index else b""
            ends = np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + start + 1
            if block and np.array_equal(ends, self._offsets[index + 1 : stop + 1]):
                yield from map(self._cells, block.split(b"\n"), range(index, stop))
            else:
                # The first row, a huge one, an unended last one or a wrong index: each has its check in `_row`.
                stop = max(stop, index + 1) if index else 1
                yield from map(self.__getitem__, range(index, stop))
            index = stop

    def decode(self, index: int, *, key: str | None = None) -> bytes:
        """The bytes that a row's last cell holds as base64. With `key`, the first cell must equal it."""
        row, start = self._row(index)
        first_tab = row.find(b"\t")
        if first_tab < 0:
            raise DataError(f"{self.place(index)} is short: it needs a key, a tab and base64. Mend or remove the row.")
        if key is not None and (found := self._cells(row[start:first_tab], index)[0]) != key:
            raise KeyMismatchError(f"{self.place(index)} has the key {found!r}, not {key!r}.")
        cell = memoryview(row)[row.rfind(b"\t") + 1 : -1 if row.endswith(b"\n") else None]
        try:
            if cell:
                return pybase64.b64decode(cell, validate=True)
        except ValueError:
            pass
        return self._decode_untidy(row[first_tab:].rstrip(), index)

    def head(self, index: int, count: int = 1) -> list[str]:
        """The first `count` cells of a row, or as many as it has, without reading a long cell after them."""
        start, stop = self._span(index)
        if start and stop - start > _HEAD_BYTES:
            *cells, _ = self._read(start - 1, _HEAD_BYTES).split(b"\t", count)
            if len(cells) == count and (joined := b"\t".join(cells)).rfind(b"\n") == 0:
                return self._cells(joined[1:], index)
        return self[index][:count]

    def place(self, index: int) -> str:
        """The file and the row, for a message."""
        return f"{self.path}, row {index % len(self) + 1}"

    def stamp(self, index: int) -> int:
        """A number for the row that changes when the file does."""
        return hash((*self._state, index)) & (2**63 - 1)

    def close(self) -> None:
        """Release the file. A later read opens it for that read alone."""
        if self._file is not None:
            self._file.close()
            self._file = None

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_file": None}

    def __repr__(self) -> str:
        return f"TsvFile({self.path!r})"

    def _span(self, index: int) -> tuple[int, int]:
        count = len(self)
        if not -count <= as_integer(index) < count:
            raise IndexError(f"{self.path} has {count} rows, so there is none at index {index}")
        index = as_integer(index) % count
        return self._offsets.item(index), self._offsets.item(index + 1)

    def _row(self, index: int, *, rescanned: bool = False) -> tuple[bytes, int]:
        """Bytes that end with a row which is checked to be whole, and where in them its text starts."""
        start, stop = self._span(index)
        if stop - start > MAX_ROW_BYTES:
            raise DataError(f"{self.place(index)} is past the limit of 2 GiB for a row. Is this a TSV file?")
        first = max(start - 1, 0)
        row = self._read(first, stop - first)
        if is_whole_row(row, start, stop, self._state[0]):
            return row, 1 if start else len(BOM_UTF8) * row.startswith(BOM_UTF8)
        if rescanned:
            raise self._changed()
        self._rescan()
        return self._row(index, rescanned=True)

    def _read(self, start: int, count: int) -> bytes:
        if self._file is not None:
            return read_at(self._file, start, count)
        with self._reopen() as file:
            return read_at(file, start, count)

    def _reopen(self) -> FileIO:
        file = open_tsv(self._absolute)
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self._state[0], self._state[2]):
            file.close()
            raise self._changed()
        return file

    def _rescan(self) -> None:
        with self._reopen() as file:
            offsets = load_offsets(file, os.fstat(file.fileno()), rescan=True)
        if len(offsets) != len(self._offsets):
            raise DataError(
                f"the line index of {self.path} was wrong: the file has {len(offsets) - 1} rows, not {len(self)}. "
                "The index has been rebuilt; open the file again."
            )
        self._offsets = offsets

    def _changed(self) -> DataError:
        return DataError(f"{self.path} changed while it was open. Open it again once it is complete.")

    def _cells(self, line: bytes, index: int) -> list[str]:
        try:
            return [cell.strip() for cell in line.decode().split("\t")]
        except UnicodeDecodeError as error:
            raise DataError(f"{self.place(index)} is not UTF-8 text. Save the file as UTF-8.") from error

    def _decode_untidy(self, cells: bytes, index: int) -> bytes:
        """Decode after a Windows line end, spaces or a trailing tab, or from the URL-safe alphabet."""
        cell = cells.rpartition(b"\t")[2].strip()
        if not cell:
            raise DataError(f"{self.place(index)} is short: its base64 cell is empty. Mend or remove the row.")
        try:
            return pybase64.b64decode(cell, altchars=b"-_" if b"-" in cell or b"_" in cell else None, validate=True)
        except ValueError as error:
            raise DataError(
                f"{self.place(index)}: the last cell is not valid base64; it may be cut short. Mend or remove the row."
            ) from error


class ArchivedTsvFile(TsvFile):
    """A TSV file in an archive. Its index cannot be mended there, so the rows are found once and remembered."""

    def __init__(self, path: Path) -> None:
        self.path, self._ranges = str(path), FileRanges(path)
        self._state, self._offsets = self._ranges.state, scanned_offsets(path, self._ranges.read)

    def _read(self, start: int, count: int) -> bytes:
        return self._ranges.read(start, count)

    def _rescan(self) -> None:
        raise self._changed()


class KeyMismatchError(DataError):
    """A row's first cell is not the key that was expected."""
