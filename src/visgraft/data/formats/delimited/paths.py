"""Which column of a table names the images, and where they are."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.archives.path import is_file
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.names import is_plain_folder, table_split
from visgraft.data.formats.delimited.search import locate, matches
from visgraft.data.formats.other_places import is_of_another_place, unshared
from visgraft.data.images.listing import IMAGE_SUFFIXES, list_images, visible_entries

_PROBES = 20
_FOR_LABELS = re.compile(r"(annotation|label|list|split)s?|meta", re.IGNORECASE)


class ImagesNotFoundError(DataError):
    """No column of a table leads to any image."""


def find_paths(cells: Cells, splits: Sequence[str | None] = (), version: int = 2) -> tuple[int, Path, list[str]]:
    """The column, a folder, and each row's path from it. Single missing files are reported later.

    `splits` has each row's split, if a column gives it. The folder is the table's own, or the one above.
    """
    table, root = cells.table, cells.table.parent
    prefix = f"{root.absolute().as_posix().rstrip('/')}/"
    step = len(cells.lines) // _PROBES + 1
    probes = {tuple(_key(cell, prefix) for cell in cells.columns[each][::step]): each for each in cells.layout.path}
    if found := [column for keys, column in probes.items() if any(_is_image(root, key, cells) for key in keys)]:
        if len(found) > 1:
            raise cells.ambiguous("path", found)
        keys = _keys(cells, found[0], prefix)
        return found[0], root, _with_those_of_other_places(keys, table) if version > 1 else keys

    root, files = _files_near(table)
    column = _best_column(cells, probes, files)
    keys = _keys(cells, column, prefix)
    if not cells.layout.is_path_named and matches({cells.name(column)}, files):
        raise DataError(f"{table} has no header, and its paths have no extension. Add a first line such as id,label.")
    rows_by_split = defaultdict(list)
    for row, split in enumerate(splits or [table_split(table)] * len(keys)):
        rows_by_split[split].append(row)
    for split, rows in rows_by_split.items():
        for row, key in zip(rows, locate([keys[row] for row in rows], files, table, split), strict=True):
            keys[row] = key
    return column, root, keys


def folder_above(folder: Path) -> Path:
    return folder / ".." if folder.name in ("", "..") else folder.parent


def _with_those_of_other_places(keys: list[str], table: Path) -> list[str]:
    """For a table in which only some paths are right as they stand."""
    root = table.parent
    by_folder = defaultdict(list)
    for key in filter(is_of_another_place, dict.fromkeys(keys)):
        by_folder[posixpath.dirname(key)].append(key)
    if not (lost := [key for own in by_folder.values() if not any(is_file(root / key) for key in own) for key in own]):
        return keys
    moved = unshared(keys, dict(zip(lost, locate(lost, list_images(root)[0], table, table_split(table)), strict=True)))
    return [moved.get(key, key) for key in keys]


def _files_near(table: Path) -> tuple[Path, list[str]]:
    """The images under the table's folder. One that holds only lists, such as meta/, has them beside it."""
    root = table.parent
    files, above = list_images(root)[0], folder_above(root)
    is_for_labels = bool(_FOR_LABELS.fullmatch(root.name))
    if not is_for_labels and (files or any(entry.is_dir() for entry in visible_entries(root))):
        return root, files
    # A neighbour of any other name may be another dataset, with the same file names.
    names = sorted(entry.name for entry in visible_entries(above) if entry.is_dir() and is_plain_folder(entry.name))
    beside = [f"{name}/{key}" for name in names for key in list_images(above / name)[0]]
    # The images in annotations/ are likely to be masks.
    return (above, beside + [f"{root.name}/{key}" for key in files]) if beside or not files else (root, files)


def _best_column(cells: Cells, probes: dict[tuple[str, ...], int], files: list[str]) -> int:
    """The column that names the most images. Small numbers in any column name a few, where files are numbered."""
    found = {key for keys in matches({key for keys in probes for key in keys}, files).values() for key in keys}
    hits = {column: found.intersection(keys) for keys, column in probes.items()}
    scores = {
        column: (
            any(key.lower().endswith(IMAGE_SUFFIXES) for key in keys),
            len(keys),
            len(set(cells.columns[column])),
            not _is_index(cells, column),
        )
        for column, keys in hits.items()
        if keys
    }
    if not scores:
        first = cells.layout.path[0]
        what = f"line {cells.lines[0]} names {cells.columns[first][0]!r:.200}, and there is no such file"
        if not cells.layout.is_path_named:
            what = f"none of {cells.listed(cells.layout.path)} names one. The path_column option names that column"
        raise ImagesNotFoundError(
            f"cannot find the images of {cells.table}: {what}. Paths are relative to the table's folder, "
            f"{cells.table.parent.absolute()}, or to any folder under it."
        )
    best = [column for column, score in scores.items() if score == max(scores.values())]
    if len(best) > 1:
        raise cells.ambiguous("path", best)
    return best[0]


def _is_index(cells: Cells, column: int) -> bool:
    """Whether pandas wrote the column for its row numbers."""
    return cells.name(column) in ("", "index", "Unnamed: 0")


def _is_image(folder: Path, key: str, cells: Cells) -> bool:
    return (cells.layout.is_path_named or key.lower().endswith(IMAGE_SUFFIXES)) and is_file(folder / key)


def _keys(cells: Cells, column: int, prefix: str) -> list[str]:
    for row, cell in enumerate(cells.columns[column]):
        if not cell or "\0" in cell:
            raise DataError(f"{cells.place(row)} has no usable path. Fill it in or remove the line.")
    return [_key(cell, prefix) for cell in cells.columns[column]]


def _key(cell: str, prefix: str) -> str:
    return posixpath.normpath(unguard(cell).replace("\\", "/")).removeprefix(prefix)
