"""Which column of a label table names the images, and which folder they are in."""

import posixpath
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.archives.path import is_file
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.images.listing import visible_entries

_PROBES = 20


def find_paths(cells: Cells) -> tuple[int, Path, list[str]]:
    """The column, the folder of the images, and each row's path in it. Single missing files are reported later."""
    table, candidates = cells.table, cells.layout.path
    prefix = f"{table.parent.absolute().as_posix().rstrip('/')}/"
    step = len(cells.lines) // _PROBES + 1
    by_probes = {tuple(_key(cell, prefix) for cell in cells.columns[column][::step]): column for column in candidates}
    root = _find_root(table, [key for probes in by_probes for key in probes])
    if root is None:
        raise DataError(
            f"cannot find the images of {table}: line {cells.lines[0]} names {cells.columns[candidates[0]][0]!r}, and "
            f"there is no such file. Paths are relative to the table's folder, {prefix}, or to a folder in it, and "
            "include the file's extension."
        )
    found = [column for probes, column in by_probes.items() if _has_any(root, list(probes))]
    if len(found) > 1:
        raise cells.ambiguous("path", found)
    for row, cell in enumerate(cells.columns[found[0]]):
        if not cell or "\0" in cell:
            raise DataError(f"{cells.place(row)} has no usable path. Fill it in or remove the line.")
    return found[0], root, [_key(cell, prefix) for cell in cells.columns[found[0]]]


def _find_root(table: Path, probes: list[str]) -> Path | None:
    if _has_any(table.parent, probes):
        return table.parent
    folders = sorted(table.parent / entry.name for entry in visible_entries(table.parent) if entry.is_dir())
    found = [folder for folder in folders if _has_any(folder, probes)]
    # Splits may reuse file names, and masks or thumbnails always do.
    for name in (table.stem.lower(), f"{table.stem.lower()}_images", "images"):
        found = [folder for folder in found if folder.name.lower() == name] or found
    if len(found) > 1:
        raise DataError(
            f"the images of {table} could be those in {first_few(folder.name for folder in found)}. "
            "Put the folder's name in front of each path."
        )
    return found[0] if found else None


def _has_any(folder: Path, keys: list[str]) -> bool:
    return any(is_file(folder / key) for key in keys)


def _key(cell: str, prefix: str) -> str:
    return posixpath.normpath(unguard(cell).replace("\\", "/")).removeprefix(prefix)
