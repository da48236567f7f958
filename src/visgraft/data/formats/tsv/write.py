"""Writing, joining, indexing and deleting TSV files."""

import os
import re
import reprlib
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import numpy as np

from visgraft.core.errors import DataError, WriteError
from visgraft.core.files import PathLike, atomic_path
from visgraft.core.outputs import Output, leave_receipt, require_replaceable
from visgraft.data.archives.archive import file_state
from visgraft.data.formats.tsv.lineidx import Offsets, index_paths, open_tsv, read_at, scan_offsets
from visgraft.data.formats.tsv.lineidx_check import (
    fill_indexes,
    forget,
    load_offsets,
    new_indexes,
    remember,
    write_indexes,
)
from visgraft.data.images.listing import IMAGE_SUFFIXES

_COPY_BYTES = 2**24
# A cell after the key that holds JSON objects, or an image: base64 that is too long for a word and is no hex digest.
_PAYLOAD = re.compile(rb'\t(\[\s*[{\]]|\{\s*"|(?![0-9a-fA-F]+\b)[\w+/-]{80,}=*(\s|$))')


def write_tsv(rows: Iterable[Iterable[object]], path: PathLike) -> int:
    """Write rows and both line indexes atomically, and return the number of rows.

    A cell is text, UTF-8 bytes such as base64, or a number. The format has no quoting, so a cell with a tab or a line
    break is refused, and readers strip the white space around each cell. The path may also come first.
    """
    if isinstance(rows, str | os.PathLike) and not isinstance(path, str | os.PathLike):
        rows, path = path, rows
    target = os.fspath(path)
    offsets = array("q", [0])
    if Path(target).is_dir():
        raise WriteError(f"cannot write {path}: it is a folder. Name a file.")
    with _replacing(target, atomic_path(target)) as (partial, indexes):
        with partial.open("wb", buffering=2**20) as file:
            for number, row in enumerate(rows):
                line = _encode_row(row, target, number)
                if number == 0 and line.startswith(BOM_UTF8):
                    line = BOM_UTF8 + line  # The reader takes the first one for a byte order mark.
                offsets.append(offsets[-1] + file.write(line))
        fill_indexes(indexes, [np.frombuffer(offsets, np.int64)])
    remember(target, Path(target).stat())
    return len(offsets) - 1


def concat_tsv(sources: Iterable[PathLike], path: PathLike, *, overwrite: bool = False) -> int:
    """Join TSV files atomically, shifting their indexes, and return the number of rows.

    Without `overwrite`, it replaces only an earlier join that nobody has changed and that is not among the `sources`.
    """
    if isinstance(sources, str | os.PathLike):
        raise DataError(f"concat_tsv takes a list of files and then the output, but got the single path {sources}.")
    paths = [os.fspath(source) for source in sources]
    shards = list(_plan_join(paths))
    joined = Output(path, "data concat", inputs=paths, overwrite=overwrite)
    target = os.fspath(joined.path)
    sides = [Path(index) for index in index_paths(target)]
    # Any reader may have rebuilt the indexes of an earlier join.
    foreign = [side for side in sides if not (joined.path.exists() and _begins_as_index(side))]
    require_replaceable(foreign, "data concat", overwrite=overwrite)
    # Waiting for the disk takes several times as long as the copy. It is owed only when an older file is at stake.
    with _replacing(target, joined.writing(durable=joined.path.exists())) as (partial, indexes):
        with ThreadPoolExecutor(1) as pool, partial.open("wb") as output:
            indexing = pool.submit(fill_indexes, indexes, map(_shifted_offsets, shards))
            for shard in shards:
                with open_tsv(shard.path) as file:
                    for piece in _uncopied(file, output.fileno(), shard):
                        output.write(piece)
                output.write(shard.ending)
                output.flush()
        count = indexing.result()
    for side in sides:
        with suppress(OSError, WriteError):
            leave_receipt(side, "data concat")
    remember(target, Path(target).stat())
    return count


def index_tsv(path: PathLike) -> int:
    """Read a TSV file through, write both of its indexes, and return the number of rows."""
    target = os.fspath(path)
    with open_tsv(target) as file:
        status = os.fstat(file.fileno())
        offsets = scan_offsets(file, status.st_size)
    write_indexes(target, offsets)
    remember(target, status)
    return len(offsets) - 1


def remove_tsv(*paths: PathLike) -> None:
    """Delete TSV files with their indexes. If a path names nothing, or another kind of file, no file is deleted."""
    # The indexes go first: a file without them is still whole.
    groups = [[*index_paths(os.fspath(path)), os.fspath(path)] for path in paths]
    for group in groups:
        if Path(group[-1]).is_dir() or not any(map(os.path.lexists, group)):
            raise DataError(f"cannot remove {group[-1]}: there is no such file. Nothing was removed.")
        if not _is_tsv(group[-1]):
            raise DataError(
                f"cannot remove {group[-1]}: it is not a TSV file of images or their annotations. "
                "Nothing was removed. Use rm for label tables and other files."
            )
    for group in groups:
        forget(group[-1])
        for path in group:
            try:
                Path(path).unlink(missing_ok=True)
            except OSError as error:
                raise WriteError(f"cannot remove {path}: {error.strerror}. Check its permissions.") from error


def _is_tsv(path: str) -> bool:
    """Rows of images or JSON, a labelmap, or other rows with an index of their own that list no image files."""
    is_named = path.lower().endswith(".tsv")
    if not Path(path).exists():  # Only its indexes are left, or a link to nothing.
        return is_named
    with open_tsv(path) as file:
        start = read_at(file, 0, 2**12)
    is_indexed = any(map(os.path.exists, index_paths(path))) and not Path(path).with_suffix(".tsv").exists()
    if b"\0" in start or not (is_named or (is_indexed and b"\t" in start)):
        return False
    if not start or path.endswith((".labelmap.tsv", ".linelist.tsv")) or _PAYLOAD.search(start.partition(b"\n")[0]):
        return True
    cells = re.split(r'[\s,;"]', start.decode(errors="replace").lower())
    return any(map(os.path.exists, index_paths(path))) and not any(cell.endswith(IMAGE_SUFFIXES) for cell in cells)


def _begins_as_index(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(8).startswith((b"0\n", bytes(8)))
    return False


@contextmanager
def _replacing(path: str, writing: AbstractContextManager[Path]) -> Iterator[tuple[Path, list[Path]]]:
    """Yield where to write a TSV file and its indexes, which then take the place of the old ones."""
    with new_indexes(path) as indexes, writing as partial:
        yield partial, indexes
        # A kill between the renames must leave the indexes missing, never stale.
        for index in index_paths(path):
            Path(index).unlink(missing_ok=True)


def _encode_row(row: Iterable[object], path: str, number: int) -> bytes:
    try:
        cells = [] if isinstance(row, str | bytes) else [_encode_cell(cell) for cell in row]
    except (TypeError, UnicodeError) as error:
        raise DataError(f"cannot write {path}, row {number + 1}: {error}. Cells must be UTF-8 text.") from error
    if not cells:
        raise DataError(f"cannot write {path}, row {number + 1}: {reprlib.repr(row)} is not a list of cells.")
    for column, cell in enumerate(cells):
        if b"\t" in cell or b"\n" in cell or b"\r" in cell:
            raise DataError(
                f"cannot write {path}, row {number + 1}: cell {column + 1}, {reprlib.repr(cell.decode())}, holds a tab "
                "or a line break, and TSV has no quoting. Store such text as JSON."
            )
    return b"\t".join(cells) + b"\n"


def _encode_cell(cell: object) -> bytes:
    if isinstance(cell, bytes):
        return cell if cell.isascii() else cell.decode().encode()
    if isinstance(cell, str | int | float | np.number | os.PathLike):
        return str(cell).encode()
    raise TypeError(f"a cell is a {type(cell).__name__}")


@dataclass(frozen=True)
class _Shard:
    """The bytes from `start` on of a file, and the newline that its last row may lack, go to `position`."""

    path: str
    status: os.stat_result
    start: int
    ending: bytes
    position: int


def _plan_join(paths: Iterable[str]) -> Iterator[_Shard]:
    total = 0
    for path in paths:
        index_paths(path)  # Refuses an index that a shell pattern caught.
        with open_tsv(path) as file:
            status = os.fstat(file.fileno())
            if not status.st_size:
                continue
            # In the middle of the output a byte order mark would become part of a key.
            start = len(BOM_UTF8) if total and read_at(file, 0, len(BOM_UTF8)) == BOM_UTF8 else 0
            ending = b"" if read_at(file, status.st_size - 1, 1) == b"\n" else b"\n"
        yield _Shard(path, status, start, ending, total)
        total += status.st_size - start + len(ending)


def _shifted_offsets(shard: _Shard) -> Offsets:
    with open_tsv(shard.path) as file:
        offsets = load_offsets(file, shard.status)
        _check_unchanged(file, shard)
    offsets += shard.position - shard.start
    offsets[0] = shard.position
    return offsets


def _uncopied(file: FileIO, output: int, shard: _Shard) -> Iterable[bytes]:
    """Have the kernel copy the shard to the descriptor `output`, and yield whatever it would not."""
    position, size = shard.start, shard.status.st_size
    with suppress(AttributeError, OSError):  # Only Linux has it, and not between all file systems.
        while position < size and (copied := os.copy_file_range(file.fileno(), output, size - position, position)):
            position += copied
    for start in range(position, size, _COPY_BYTES):
        yield read_at(file, start, min(_COPY_BYTES, size - start))
    _check_unchanged(file, shard)


def _check_unchanged(file: FileIO, shard: _Shard) -> None:
    if file_state(os.fstat(file.fileno())) != file_state(shard.status):
        raise DataError(f"{shard.path} changed while it was being copied. Wait until it is complete, and try again.")
