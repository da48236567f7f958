"""Reading a label table's rows, and finding its separator, its header and the columns that matter."""

import csv
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.splits import split_name

MAX_LINE_CHARACTERS = 2**20

_SEPARATORS = ",;\t|"
_ROWS_BEFORE_HEADER = 50
# Headers are compared without case, spaces, punctuation or a plural s.
_USUAL_NAMES = {
    "path": "path filepath imagepath imgpath relativepath file filename fname imagefile imagefilename "
    "image img imagename imgname photo picture imageid",
    "label": "label class category classname labelname categoryname classlabel target species breed classid labelid",
    "split": "split set subset dataset partition phase stage usage",
}

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """Where a table keeps what. Each column is a list of candidates, which only the cells can tell apart."""

    separator: str
    first_line: int
    header: list[str]
    path: list[int]
    label: list[int]
    split: list[int]


def read_rows(table: Path, separator: str, *, strict: bool = True) -> Generator[Row, None, None]:
    """Yield the first line number and the stripped cells of each row that is not empty."""
    line = 1
    try:
        with table.open(encoding="utf-8-sig", newline="") as file:
            # Strict reading finds a quote that was left open, but it would also refuse spaces after a closed one.
            padding = re.compile(f'(?<!")" +(?=[{separator}\\r\\n]|$)')
            lines = (padding.sub('"', text) if '" ' in text else text for text in _lines(file, table))
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
    except UnicodeDecodeError as error:
        raise DataError(f"{table} is not UTF-8 text. Save it as CSV UTF-8.") from error
    except csv.Error as error:
        raise DataError(f"cannot read line {line} of {table}: {error}. Check the quotes on that line.") from error
    except OSError as error:
        raise DataError(f"cannot read {table}: {error.strerror or error}. Check the path and permissions.") from error


def find_layout(table: Path, chosen: dict[str, str | None]) -> Layout:
    """Find the first row that is a header, or failing that a sample. `chosen` holds the user's column names."""
    starts: list[tuple[int, str, list[str]]] = []
    for separator in _SEPARATORS:
        with closing(read_rows(table, separator, strict=False)) as rows:
            starts += [(line, separator, cells) for line, cells in islice(rows, _ROWS_BEFORE_HEADER)]
    if not starts:
        raise DataError(f"{table} is empty. It needs a header such as path,label and a row for each image.")
    starts.sort(key=lambda start: (start[0], -len(start[2])))
    header: list[str] = []
    for line, separator, cells in starts:
        columns = {role: _columns(cells, role, name) for role, name in chosen.items()}
        if columns["path"] and columns["label"] and (columns["split"] or not chosen["split"]):
            return Layout(separator, line + 1, cells, **columns)
        if len(cells) > 1 and any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            # With unknown names above it, the label could be any column.
            above = [start for start in starts if start[0] < line and start[1] == separator]
            header = above[-1][2] if above else []
            if sum(map(bool, header)) < 2 and not any(chosen.values()) and (layout := _bare(separator, line, cells)):
                return layout
            break
    raise _missing_column(table, header or max((cells for _, _, cells in starts), key=len), chosen)


def _lines(file: TextIO, table: Path) -> Iterator[str]:
    while line := file.readline(MAX_LINE_CHARACTERS + 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise DataError(f"{table} has a line of over {MAX_LINE_CHARACTERS:,} characters, so it is no label table.")
        yield line


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _columns(cells: list[str], role: str, name: str | None) -> list[int]:
    if name is not None:
        exact = [column for column, cell in enumerate(cells) if cell == name]
        return exact or [column for column, cell in enumerate(cells) if cell and _plain(cell) == _plain(name)]
    usual = _USUAL_NAMES[role].split()
    spellings = {*usual, *(f"{word}s" for word in usual), *(["classes", "categories"] if role == "label" else [])}
    return [column for column, cell in enumerate(cells) if _plain(cell) in spellings]


def _bare(separator: str, line: int, cells: list[str]) -> Layout | None:
    """The layout of a table without a header, if its first row leaves no doubt."""
    filled = [column for column, cell in enumerate(cells) if cell]
    path = [column for column in filled if cells[column].lower().endswith(IMAGE_SUFFIXES)]
    split = [column for column in filled if len(filled) == 3 and split_name(cells[column])]
    label = [column for column in filled if column not in path + split]
    if len(path) != 1 or len(label) != 1:
        return None
    return Layout(separator, line, [f"column {number}" for number in range(1, max(filled) + 2)], path, label, split)


def _missing_column(table: Path, header: list[str], chosen: dict[str, str | None]) -> DataError:
    missing = [role for role, name in chosen.items() if not _columns(header, role, name) and (name or role != "split")]
    role = missing[0] if missing else "path"
    columns = f"Its header reads {first_few((repr(cell[:40]) for cell in header), 12)}."
    if name := chosen[role]:
        return DataError(f"{table} has no column {name!r}. {columns}{suggest(name, header)}")
    return DataError(
        f"{table} has no {role} column. {columns} Call one of them {role!r}, or name it with the {role}_column option."
    )
