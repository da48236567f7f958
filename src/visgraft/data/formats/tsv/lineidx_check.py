"""Getting an index that can be relied on: check the one beside the file, rebuild it if wrong, remember the verdict.

The verdict is a receipt in the cache: one line that names the exact state of the file and of its indexes.
When `.lineidx.8b` is missing or could not be mended, the offsets follow that line.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from io import FileIO
from pathlib import Path

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import WriteError
from visgraft.core.files import atomic_path, cache_folder
from visgraft.data.archives.archive import file_state
from visgraft.data.formats.tsv import lineidx
from visgraft.data.formats.tsv.lineidx import Offsets

_RECEIPT_VERSION = 1
# Scanning a file this small is as quick as looking up its receipt.
_SMALL_BYTES = 2**20
# Past this size a scan would keep every machine of a job waiting, so the index is tried on a sample of the rows.
_FULL_CHECK_BYTES = 2**28
_SAMPLED_ROWS = 256


def load_offsets(file: FileIO, status: os.stat_result, *, rescan: bool = False) -> Offsets:
    """The offsets of an open TSV file. With `rescan`, nothing but the file itself is consulted."""
    path, size = str(file.name), status.st_size
    decimal, binary = lineidx.index_paths(path)
    if size > _SMALL_BYTES and not rescan and (remembered := _recall(path, status)) is not None:
        return remembered

    from_binary = lineidx.read_binary_index(binary, size)
    offsets = None
    if size > _FULL_CHECK_BYTES and not rescan:
        offsets = lineidx.read_decimal_index(decimal, size) if from_binary is None else from_binary
        if offsets is not None and not _passes_sample(file, offsets):
            offsets = None
    sampled = offsets is not None
    if offsets is None:
        offsets = lineidx.scan_offsets(file, size)

    right = {
        decimal: lineidx.decimal_index_equals(decimal, offsets),
        binary: from_binary is not None and np.array_equal(from_binary, offsets),
    }
    wrong = [index for index in right if not right[index] and Path(index).exists()]
    if wrong and sampled:
        return load_offsets(file, status, rescan=True)
    if wrong:
        log.warning("%s does not match %s, so the index is rebuilt.", " and ".join(wrong), path)
    if wrong or not any(right.values()):
        with suppress(WriteError):  # The folder is read-only: the receipt takes the offsets.
            write_indexes(path, offsets)
            right[binary] = True
    remember(path, status, None if right[binary] else offsets)
    return offsets


def scanned_offsets(path: Path, read: Callable[[int, int], bytes]) -> Offsets:
    """The offsets of a file that has no place for an index beside it."""
    status = path.stat()
    if (offsets := _recall(str(path), status)) is None:
        offsets = lineidx.find_rows(read, status.st_size, str(path))
        remember(str(path), status, offsets)
    return offsets


def write_indexes(path: str, offsets: Offsets) -> None:
    """Write both indexes beside a TSV file."""
    with new_indexes(path) as partials:
        fill_indexes(partials, [offsets])


@contextmanager
def new_indexes(path: str) -> Iterator[list[Path]]:
    """Yield the paths for `fill_indexes`. An index can be made again, so nothing waits for the disk."""
    decimal, binary = (atomic_path(index, durable=False) for index in lineidx.index_paths(path))
    with binary as second, decimal as first:
        yield [first, second]


def fill_indexes(paths: list[Path], parts: Iterable[Offsets]) -> int:
    """Write the decimal index to the first path and the binary one to the second. Return the number of rows."""
    with paths[0].open("wb") as decimal, paths[1].open("wb") as binary:
        for offsets in parts:
            decimal.writelines(lineidx.decimal_index(offsets))
            binary.write(lineidx.binary_index(offsets))
        return binary.tell() // 8


def remember(path: str, status: os.stat_result, offsets: Offsets | None = None) -> None:
    """Record that `.lineidx.8b`, or else `offsets`, is right for the file in the state `status`."""
    if status.st_size > _SMALL_BYTES:
        with suppress(WriteError), atomic_path(_receipt_path(path), durable=False) as partial:
            header = _state(path, status) + (b"beside\n" if offsets is None else b"%d\n" % len(offsets))
            partial.write_bytes(header if offsets is None else header + lineidx.binary_index(offsets))


def forget(path: str) -> None:
    """Delete a file's receipt."""
    with suppress(OSError):
        _receipt_path(path).unlink()


def is_whole_row(framed: bytes, start: int, stop: int, size: int) -> bool:
    """Whether bytes `start` to `stop` of a file are one row. `framed` is them, after the byte before if any."""
    lead = 1 if start else 0
    return (
        len(framed) == stop - start + lead > lead
        and (not lead or framed[0] == lineidx.NEWLINE)
        and (stop == size or framed[-1] == lineidx.NEWLINE)
        and framed.find(b"\n", lead, -1) < 0
    )


def _passes_sample(file: FileIO, offsets: Offsets) -> bool:
    lengths = np.diff(offsets)
    if offsets[0] != 0 or offsets.min() < 0 or not 0 < lengths.min() <= lengths.max() <= _FULL_CHECK_BYTES:
        return False
    # A lost entry shows as one long row, and an extra entry as a short one.
    rows = {*np.linspace(0, len(lengths) - 1, _SAMPLED_ROWS).astype(int), lengths.argmax(), lengths.argmin()}
    for row in sorted(rows):
        start, stop = offsets[row : row + 2].tolist()
        first = max(start - 1, 0)
        if not is_whole_row(lineidx.read_at(file, first, stop - first), start, stop, offsets[-1]):
            return False
    return True


def _recall(path: str, status: os.stat_result) -> Offsets | None:
    receipt = str(_receipt_path(path))
    try:
        with open(receipt, "rb") as file:  # noqa: PTH123
            header = file.readline(1024)
    except OSError:
        return None
    state = _state(path, status)
    if header == state + b"beside\n":
        return lineidx.read_binary_index(lineidx.index_paths(path)[1], status.st_size)
    if header.startswith(state):
        offsets = lineidx.read_binary_index(receipt, status.st_size, skip=len(header))
        if offsets is not None and header == state + b"%d\n" % len(offsets):
            return offsets
    return None


def _state(path: str, status: os.stat_result) -> bytes:
    states: list[object] = [_RECEIPT_VERSION, file_state(status)]
    for index in lineidx.index_paths(path):
        try:
            states.append(file_state(os.stat(index)))  # noqa: PTH116
        except OSError:
            states.append(None)
    return repr(states).encode()


def _receipt_path(path: str) -> Path:
    name = blake2b(os.fsencode(os.path.abspath(path)), digest_size=16).hexdigest()  # noqa: PTH100
    return cache_folder(f"lineidx/{name}")
