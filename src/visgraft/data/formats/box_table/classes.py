"""The class of each box in a table."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.box_names import is_coordinate
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import read_rows
from visgraft.data.formats.label_table.headers import header_words
from visgraft.data.formats.label_table.numbers import MISSING, number_counts
from visgraft.data.formats.split_files import files_in, read_lines

ONE_CLASS = "one-class"
ANY_OBJECT = "object"

_CLASS_WORD = re.compile(r"(.* )?(\w*labels?|class(es)?|cls|cat|categor(y|ies)|tags?|species)( (name|id|idx|index))?")
_ABOUT_THE_IMAGE = re.compile(
    r"(.* )?(source|domain|id|url|uri|path|file|folder|video|sequence|camera|date|time|at|annotator|user|licen[cs]e)"
    r"( name)?"
)


def class_cells(cells: Cells, taken: Sequence[int], keys: Sequence[str], rows: Sequence[int]) -> list[str]:
    """The class in each of the `rows` that have a box. The columns that are `taken` hold something else."""
    free = {
        column: [cells.columns[column][row] for row in rows]
        for column in cells.columns
        if column not in taken and not is_coordinate(cells.name(column))
    }
    columns = [column for column in cells.layout.label if column in free]
    columns = columns or [column for column in free if _CLASS_WORD.fullmatch(header_words(cells, column))]
    columns = columns or _by_content(cells, free, [keys[row] for row in rows])
    if not columns:
        return [ANY_OBJECT] * len(rows)
    combinations = len(set(zip(*(free[column] for column in columns), strict=True)))
    if any(len(set(free[column])) != combinations for column in columns):
        raise cells.ambiguous("label", columns)
    # Of a code and a name that say the same, the name.
    texts = min((free[column] for column in columns), key=lambda texts: all(map(_is_a_code, set(texts))))
    names = {text: re.sub(r"^([0-9]+)\.0+$", r"\1", unguard(text)) for text in dict.fromkeys(texts)}
    for text in names:
        if text.casefold() in MISSING - {"none", "-", "?"}:
            raise DataError(f"{cells.place(rows[texts.index(text)])} has a box of class {text!r}. Give it a class.")
    listed = _listed_names(cells.table, set(names.values()))
    return [listed.get(names[text], names[text]) for text in texts]


def _by_content(cells: Cells, free: dict[int, list[str]], keys: list[str]) -> list[int]:
    """Words that differ among the boxes of one image are classes. Those that never do may describe the image."""
    worded = [
        column
        for column, texts in free.items()
        if any(texts) and not number_counts(texts) and not _ABOUT_THE_IMAGE.fullmatch(header_words(cells, column))
    ]
    if not cells.layout.has_header:
        return worded
    varied = [column for column in worded if len(set(free[column])) > 1]
    of_boxes = [column for column in varied if len(set(zip(keys, free[column], strict=True))) > len(set(keys))]
    if varied and (len(of_boxes) != 1 or any(text.startswith("{") for text in free[of_boxes[0]])):
        raise DataError(
            f"{cells.table} has no column called class or label. If {cells.listed(varied)} holds the classes, name it "
            f"with the label_column option. If all boxes are of one class, pass --format boxes:{ONE_CLASS}."
        )
    return of_boxes


def _is_a_code(text: str) -> bool:
    return re.fullmatch(r"-?[\d.]*|/\w/\w+", text) is not None


def _listed_names(table: Path, codes: set[str]) -> dict[str, str]:
    """From a file beside the table that names every code: Open Images' descriptions, or a name a line from 0 on."""
    if not all(map(_is_a_code, codes)):
        return {}
    for file in files_in(table.parent, ".csv", "classes.txt"):
        with suppress(DataError):
            names = {}
            if file.suffix.lower() == ".txt":
                names = {str(number): line for number, (_, line) in enumerate(read_lines(file))}
            elif file != table and "class" in file.name.lower():
                pairs = [row for _, row in read_rows(file, ",") if len(row) == 2]
                names = {code: name for pair in pairs for code, name in (pair, pair[::-1]) if _is_a_code(code)}
            if codes <= names.keys():
                return names
    return {}
