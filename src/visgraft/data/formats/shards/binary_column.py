"""Reading any row of a binary Parquet column, in memory that does not depend on the size of its file."""

import os
import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.core.extras import require_extra
from visgraft.data.archives.ranges import FileRanges
from visgraft.data.formats.shards.pages import NO_VALUE, find_spans, read_span
from visgraft.data.formats.shards.scratch import Scratch, ScratchFile

if TYPE_CHECKING:
    from pyarrow import Array
    from pyarrow.parquet import FileMetaData, ParquetFile

_ROWS_AT_ONCE = 16
_locks: dict[int, threading.Lock] = {}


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

    One whose pages cannot be read at random, as those of Zstandard, is unpacked into a temporary file.
    """

    def __init__(self, ranges: FileRanges, metadata: "FileMetaData", number: int) -> None:
        leaf, groups = metadata.schema.column(number), list(map(metadata.row_group, range(metadata.num_row_groups)))
        self._ranges, self._leaf, self._top_level = ranges, leaf.path, leaf.max_definition_level
        self._starts = [0, *accumulate(group.num_rows for group in groups)]
        self._chunks = [
            (chunk.dictionary_page_offset or chunk.data_page_offset, chunk.compression)
            for chunk in (group.column(number) for group in groups)
        ]
        self._spans: dict[int, tuple[NDArray[np.int64], ScratchFile | None]] = {}
        self._unpacked_bytes = 0

    def read(self, row: int) -> bytes | None:
        group = bisect_right(self._starts, row) - 1
        spans, scratch = self._spans.get(group) or self._look_at(group)
        span = spans[row - self._starts[group]].tolist()
        if span[-1] < 0:
            return None
        return read_span(scratch or self._ranges, span)

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_spans": {group: found for group, found in self._spans.items() if not found[1]}}

    def _look_at(self, group: int) -> tuple[NDArray[np.int64], ScratchFile | None]:
        # A fork may have copied its parent's lock while that was held.
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if group not in self._spans:
                (offset, codec), rows = self._chunks[group], self._starts[group + 1] - self._starts[group]
                scratch = Scratch(self._ranges, self._unpacked_bytes)
                if (spans := find_spans(self._ranges, offset, rows, self._top_level, codec, scratch)) is None:
                    spans = self._unpack(group, rows, scratch)
                self._spans[group], self._unpacked_bytes = (spans, scratch.file), scratch.used
            return self._spans[group]

    def _unpack(self, group: int, rows: int, scratch: Scratch) -> NDArray[np.int64]:
        spans, row = np.tile(NO_VALUE, (rows, 1)), 0
        with open_parquet(self._ranges) as file:
            for values in read_leaf(file, self._leaf, _ROWS_AT_ONCE, group):
                for value in values.to_pylist()[: rows - row]:
                    if value is not None:
                        spans[row] = scratch.store([value])[1], len(value), 0, 0, len(value)
                    row += 1
        return spans
