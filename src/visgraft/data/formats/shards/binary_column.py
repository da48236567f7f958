"""Reading any row of a binary Parquet column, in memory that does not depend on the size of its file."""

import os
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import DataError, WriteError
from visgraft.core.extras import require_extra
from visgraft.core.files import cache_folder
from visgraft.data.archives.members import unpacked_limit
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.shards.pages import NO_VALUE, find_spans, read_span

if TYPE_CHECKING:
    from pyarrow import Array
    from pyarrow.parquet import FileMetaData, ParquetFile

_ROWS_AT_ONCE = 16


@contextmanager
def open_parquet(ranges: FileRanges) -> Iterator["ParquetFile"]:
    """The file, read page by page and on no thread of pyarrow's. Faults in the block are blamed on it."""
    require_extra("parquet", f"reading {ranges.path}", "pyarrow.parquet", error=DataError)
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(ranges.as_file(), buffer_size=2**16, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        if ranges.read(0, 24).startswith(b"version https://git-lfs"):
            raise DataError(f"{ranges.path} is only a pointer of Git LFS. Run `git lfs pull` for the data.") from error
        raise DataError(
            f"{ranges.path} is damaged, cut short, encrypted or no Parquet file ({str(error).strip():.200}). "
            "Download or write it again."
        ) from error


def read_leaf(file: "ParquetFile", leaf: str, rows_at_once: int, group: int | None = None) -> Iterator["Array"]:
    """The values of one leaf of the schema, out of the structs around them."""
    from pyarrow import types

    for batch in file.iter_batches(rows_at_once, None if group is None else [group], [leaf], use_threads=False):
        values = batch.column(0)
        while types.is_struct(values.type):
            values = values.flatten()[0]
        yield values


class BinaryColumn:
    """Threads and processes can share one. A row group is looked at when one of its rows is first asked for.

    One whose pages cannot be read at random, as those of Zstandard, is unpacked into a file without a name.
    """

    def __init__(self, ranges: FileRanges, metadata: "FileMetaData", number: int) -> None:
        leaf, groups = metadata.schema.column(number), list(map(metadata.row_group, range(metadata.num_row_groups)))
        self._ranges, self._leaf, self._top_level = ranges, leaf.path, leaf.max_definition_level
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._chunks = [
            (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.compression)
            for chunk in (group.column(number) for group in groups)
        ]
        self._spans: dict[int, tuple[NDArray[np.int64], _Scratch | None]] = {}
        self._room = unpacked_limit(ranges.size)

    def read(self, row: int) -> bytes | None:
        group = bisect_right(self._starts, row) - 1
        spans, scratch = self._spans.get(group) or self._look_at(group)
        span = spans[row - self._starts[group]].tolist()
        if span[-1] < 0:
            return None
        return scratch.read(span[0], span[-1]) if scratch else read_span(self._ranges, span)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_spans": {group: found for group, found in self._spans.items() if not found[1]}}

    def _look_at(self, group: int) -> tuple[NDArray[np.int64], "_Scratch | None"]:
        with _lock(os.getpid()):
            if group not in self._spans:
                (offset, codec), rows = self._chunks[group], self._starts[group + 1] - self._starts[group]
                spans = find_spans(self._ranges, offset, rows, self._top_level, codec)
                self._spans[group] = self._unpack(group, rows) if spans is None else (spans, None)
            return self._spans[group]

    def _unpack(self, group: int, rows: int) -> tuple[NDArray[np.int64], "_Scratch"]:
        if (scratch := _scratch_files.get(os.getpid())) is None:
            log.info("%s cannot be read in place, so its images go through a temporary file.", self._ranges.path)
            scratch = _scratch_files[os.getpid()] = _Scratch()
        spans, row = np.tile(NO_VALUE, (rows, 1)), 0
        with open_parquet(self._ranges) as file:
            for values in read_leaf(file, self._leaf, _ROWS_AT_ONCE, group):
                for value in values.to_pylist()[: rows - row]:
                    if value is not None:
                        self._room -= len(value)
                        if self._room < 0:
                            raise too_large(self._ranges)
                        spans[row, [0, -1]] = scratch.append(value), len(value)
                    row += 1
        return spans, scratch


class _Scratch:
    """One a process, however many shards that reads. It goes with the last column that uses it."""

    def __init__(self) -> None:
        self._size, self._lock = 0, threading.Lock()
        with _writing():
            cache_folder("parquet").mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder("parquet"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, value: bytes) -> int:
        with self._lock, _writing():
            offset = self._file.seek(self._size)
            self._size += self._file.write(value)
            self._file.flush()
        return offset

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):  # Forks share the file's position.
            return os.pread(self._file.fileno(), size, offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


def too_large(ranges: FileRanges) -> DataError:
    return DataError(
        f"{ranges.path} unpacks past the limit of 1 GiB and 200 times its own size. "
        "If you trust it, write it again without compression."
    )


_scratch_files: weakref.WeakValueDictionary[int, _Scratch] = weakref.WeakValueDictionary()
_locks: dict[int, threading.Lock] = {}


def _lock(process: int) -> threading.Lock:
    """A fork may have copied its parent's while that was held."""
    return _locks.setdefault(process, threading.Lock())


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"cannot unpack Parquet under {cache_folder('parquet')}: {error.strerror or error}. Make room or set "
            "VISGRAFT_CACHE, or write the data with Snappy or no compression, which are read in place."
        ) from error
