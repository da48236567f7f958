"""Label tables: a CSV file with a row for each image."""

import os
import posixpath
import re
import sys
from collections import defaultdict
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.dataset import Dataset
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.label_table.layout import Layout, find_layout, read_rows
from visgraft.data.images.files import ImageFiles, class_list
from visgraft.data.splits import split_name

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")

_PROBES = 20
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_NUMBER = re.compile(r"-?[\d.]*")

Columns = dict[int, list[str]]


def open_table_splits(
    table: Path, *, path_column: str | None = None, label_column: str | None = None, split_column: str | None = None
) -> dict[str | None, Dataset]:
    """Open each split of a label table. Samples are sorted by path, so the order of the rows does not matter."""
    layout = find_layout(table, {"path": path_column, "label": label_column, "split": split_column})
    lines, columns = _read_columns(table, layout)
    keys = _choose_paths(table, layout, columns, lines)
    names = _choose_labels(table, layout, columns)
    _refuse_slips(table, names, lines)
    classes = class_list(filter(None, names))

    datasets: dict[str | None, Dataset] = {}
    for split, rows in _rows_by_split(table, layout, columns, lines, required=split_column is not None).items():
        unlabelled = [row for row in rows if not names[row]]
        # A competition's test rows come without labels.
        if unlabelled and (split != "test" or len(unlabelled) < len(rows)):
            raise DataError(f"line {lines[unlabelled[0]]} of {table} has no label. Fill it in or remove the line.")
        rows.sort(key=names.__getitem__)
        rows.sort(key=keys.__getitem__)
        datasets[split] = ImageFiles(
            table,
            table.parent,
            [keys[row] for row in rows],
            None if unlabelled else [names[row] for row in rows],
            classes,
            lines=[lines[row] for row in rows],
        )
    return datasets


def _read_columns(table: Path, layout: Layout) -> tuple[list[int], Columns]:
    """The line of each sample, and the cells of the columns that may be needed."""
    lines = []
    columns: Columns = {column: [] for column in (*layout.path, *layout.label, *layout.split)}
    needed, width = max(columns) + 1, len(layout.header)
    for line, cells in read_rows(table, layout.separator):
        # Tables that were joined with `cat` repeat their header.
        if line < layout.first_line or cells == layout.header:
            continue
        if len(cells) < needed or any(cells[width:]):
            raise DataError(
                f"line {line} of {table} has {len(cells)} cells, not {width}. "
                f"Complete or remove the line, and put quotes around any cell that holds {layout.separator!r}."
            )
        lines.append(line)
        for column, values in columns.items():
            values.append(cells[column] if column in layout.path else sys.intern(cells[column]))
    if not lines:
        raise DataError(f"{table} has a header but no rows. Add a row for each image.")
    return lines, columns


def _choose_paths(table: Path, layout: Layout, columns: Columns, lines: list[int]) -> list[str]:
    """The keys, from the column whose cells lead to files. Single missing files are the data check's to report."""
    root = f"{table.parent.absolute().as_posix().rstrip('/')}/"
    found = {}
    for column in layout.path:
        probes = tuple(_key(cell, root) for cell in columns[column][:: len(lines) // _PROBES + 1])
        if any(os.path.isfile(table.parent / key) for key in probes):  # noqa: PTH113 - this one never raises
            found[probes] = column
    if not found:
        raise DataError(
            f"cannot find the images of {table}: line {lines[0]} names {columns[layout.path[0]][0]!r}, and there is "
            f"no such file. Paths are relative to the table's folder, {root}, and include the file's extension."
        )
    if len(found) > 1:
        raise _ambiguous(table, layout, "path", list(found.values()))
    (column,) = found.values()
    for line, cell in zip(lines, columns[column], strict=True):
        if not cell or "\0" in cell:
            raise DataError(f"line {line} of {table} has no usable path. Fill it in or remove the line.")
    return [_key(cell, root) for cell in columns[column]]


def _key(cell: str, root: str) -> str:
    return posixpath.normpath(unguard(cell).replace("\\", "/")).removeprefix(root)


def _choose_labels(table: Path, layout: Layout, columns: Columns) -> list[str]:
    """The class of each row. Of two columns that say the same, such as an id and a name, the one with words."""
    candidates = [columns[column] for column in layout.label]
    combinations = len(set(zip(*candidates, strict=True)))
    if any(len(set(cells)) != combinations for cells in candidates):
        raise _ambiguous(table, layout, "label", layout.label)
    cells = min(candidates, key=lambda cells: all(map(_NUMBER.fullmatch, set(cells))))
    return [unguard(cell) for cell in cells]


def _refuse_slips(table: Path, names: list[str], lines: list[int]) -> None:
    """A slip such as "Cat" beside "cat" would make two classes. Single letters may differ by case on purpose."""
    spellings: dict[str, str] = {}
    for name in dict.fromkeys(names):
        if _CONTROL_CHARACTER.search(name):
            raise DataError(
                f"line {lines[names.index(name)]} of {table} has the label {name!r:.80}. "
                "Take the line break or control character out of it."
            )
        other = spellings.setdefault(" ".join(name.casefold().split()), name)
        if other != name and len(name) > 1:
            raise DataError(
                f"{table} has the class {other!r} on line {lines[names.index(other)]} and {name!r} on line "
                f"{lines[names.index(name)]}. Spell them alike, or give them clearly different names."
            )


def _rows_by_split(
    table: Path, layout: Layout, columns: Columns, lines: list[int], *, required: bool
) -> dict[str | None, list[int]]:
    # A column called "set" or "stage" may well hold something else.
    candidates = [
        column
        for column in layout.split
        if required
        or any(map(split_name, set(columns[column])))
        or (layout.header[column].lower() == "split" and any(columns[column]))
    ]
    if not candidates:
        return {None: list(range(len(lines)))}
    if any(columns[column] != columns[candidates[0]] for column in candidates):
        raise _ambiguous(table, layout, "split", candidates)
    rows: dict[str | None, list[int]] = defaultdict(list)
    for row, cell in enumerate(columns[candidates[0]]):
        if (split := split_name(cell)) is None:
            raise DataError(f"line {lines[row]} of {table} has the split {cell!r}. Write train, val or test.")
        rows[split].append(row)
    return rows


def _ambiguous(table: Path, layout: Layout, role: str, candidates: list[int]) -> DataError:
    names = " and ".join(repr(layout.header[column]) for column in candidates)
    return DataError(
        f"{table} has several columns that could hold the {role}, and they differ: {names}. "
        f"Choose one with the {role}_column option, or rename the others."
    )
