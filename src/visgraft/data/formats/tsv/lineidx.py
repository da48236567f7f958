"""The line index of a TSV file: finding the rows, and reading and writing `.lineidx` and `.lineidx.8b`.

In memory an index is `offsets`: int64, where each row starts, and then the size of the file.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from io import FileIO
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import progress
from visgraft.core.errors import DataError

Offsets = NDArray[np.int64]

INDEX_SUFFIXES = (".lineidx", ".lineidx.8b")
NEWLINE = ord("\n")

# Small enough for the scan's temporaries to stay in the processor's cache.
_SCAN_BYTES = 2**18
_ROWS_AT_ONCE = 2**15
_QUIET_SCAN_BYTES = 2**30
_FOUR_DIGITS = (np.arange(10_000)[:, None] // [1000, 100, 10, 1] % 10 + ord("0")).astype(np.uint8).view(np.uint32)[:, 0]
_seek_lock = threading.Lock()


def index_paths(path: str) -> tuple[str, str]:
    """The decimal and the binary index of a TSV file."""
    if path.endswith(INDEX_SUFFIXES):
        raise DataError(f"{path} is a line index. Name the TSV file that it belongs to.")
    stem = os.path.splitext(path)[0]  # noqa: PTH122 - as the other tools cut it
    return stem + INDEX_SUFFIXES[0], stem + INDEX_SUFFIXES[1]


def open_tsv(path: str) -> FileIO:
    """Open a file for `read_at`."""
    try:
        # Opening a pipe would wait for ever, and it has no offsets.
        if not os.path.isfile(path) and os.stat(path):  # noqa: PTH113, PTH116
            raise DataError(f"{path} is not a regular file. Name a TSV file.")
        return FileIO(path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}. Check the path and permissions.") from error


def read_at(file: FileIO, start: int, count: int) -> bytes:
    """Read without the file position, which threads and forked processes share."""
    try:
        if hasattr(os, "pread"):
            return os.pread(file.fileno(), count, start)
        with _seek_lock:  # Windows has no pread, and no fork either.
            file.seek(start)
            return file.read(count)
    except OSError as error:
        raise DataError(f"cannot read {file.name}: {error.strerror or error}. Check its disk.") from error


def scan_offsets(file: FileIO, size: int) -> Offsets:
    """Find the rows by reading the first `size` bytes."""
    return find_rows(partial(read_at, file), size, str(file.name))


def find_rows(read: Callable[[int, int], bytes], size: int, name: str) -> Offsets:
    """As `scan_offsets`, for whatever `read(start, count)` reads."""
    found = [np.zeros(1, np.int64)]
    bar = progress(f"indexing {name}", size) if size > _QUIET_SCAN_BYTES else nullcontext(lambda _: None)
    with bar as advance:
        for start in range(0, size, _SCAN_BYTES):
            block = read(start, min(_SCAN_BYTES, size - start))
            ends = (np.frombuffer(block, np.uint8) == NEWLINE).nonzero()[0]
            ends += start + 1
            found.append(ends)
            advance(len(block))
    if size and read(size - 1, 1) != b"\n":
        found.append(np.array([size], np.int64))
    return np.concatenate(found)


def decimal_index(offsets: Offsets) -> Iterator[bytes]:
    """The content of `.lineidx`, in pieces."""
    starts = offsets[:-1]
    # Offsets ascend, so those with one number of digits lie together and make a rectangle of text.
    bounds = [0, *np.searchsorted(starts, 10 ** np.arange(1, 19)), len(starts)]
    for digits, (first, stop) in enumerate(pairwise(bounds), 1):
        for start in range(first, stop, _ROWS_AT_ONCE):
            yield _decimal_lines(starts[start : min(start + _ROWS_AT_ONCE, stop)], digits)


def binary_index(offsets: Offsets) -> memoryview:
    """The content of `.lineidx.8b`."""
    return offsets[:-1].astype("<i8", copy=False).view(np.uint8).data


def read_binary_index(path: str, size: int, skip: int = 0) -> Offsets | None:
    """The offsets that an 8-byte index claims for a file of `size` bytes, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            count, rest = divmod(os.fstat(file.fileno()).st_size - skip, 8)
            if rest or not 0 <= count <= size:
                return None
            offsets = np.empty(count + 1, "<i8")
            file.seek(skip)
            complete = file.readinto(offsets[:-1].data) == 8 * count
    except OSError:
        return None
    offsets[-1] = size
    return offsets.astype(np.int64, copy=False) if complete else None


def read_decimal_index(path: str, size: int) -> Offsets | None:
    """The offsets that a decimal index claims for a file of `size` bytes, or None if it cannot be read."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            return np.append(np.fromiter(map(int, file), np.int64), size)
    except (OSError, ValueError, OverflowError):
        return None


def decimal_index_equals(path: str, offsets: Offsets) -> bool:
    """Whether a decimal index holds exactly these offsets."""
    try:
        # Writing the numbers is several times quicker than parsing them, and nearly every tool spells them alike.
        with open(path, "rb") as file:  # noqa: PTH123
            if all(file.read(len(piece)) == piece for piece in decimal_index(offsets)) and not file.read(1):
                return True
    except OSError:
        return False
    claimed = read_decimal_index(path, int(offsets[-1]))
    return claimed is not None and np.array_equal(claimed, offsets)


def _decimal_lines(numbers: Offsets, digits: int) -> bytes:
    groups = -(-digits // 4)
    words = np.empty((len(numbers), groups + 1), "<u4")
    words[:, groups] = NEWLINE
    for group in reversed(range(groups)):
        higher = numbers // 10_000
        words[:, group] = _FOUR_DIGITS.take(numbers - higher * 10_000)
        numbers = higher
    lines = np.ndarray(len(words), f"V{digits + 1}", words, offset=4 * groups - digits, strides=words.strides[:1])
    return lines.copy().tobytes()
