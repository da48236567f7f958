"""Reading a label table's rows, and finding its separator, its header and the columns that matter."""

import csv
import re
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from visgraft.core.errors import DataError, first_few, suggest
from visgraft.data.formats.delimited.records import holds_records, record_lines
from visgraft.data.formats.delimited.split_words import split_option
from visgraft.data.formats.delimited.text import text_lines
from visgraft.data.formats.format import ColumnOption, DataOptions
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.splits import split_name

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


class MissingColumnError(DataError):
    """A table has no column for the paths or the targets."""


class EmptyTableError(DataError):
    """A table has no rows."""


@dataclass(frozen=True)
class Layout:
    """Where a table keeps what. Each column is a list of candidates, which only the cells can tell apart.

    `label` is empty if no column has a usual name, and has `label_count` columns if the user named several.
    Without `is_path_named`, `path` has every column that has no other role.
    """

    separator: str
    first_line: int
    header: list[str]
    path: list[int]
    label: list[int]
    split: list[int]
    label_count: int = 1
    has_header: bool = True
    is_path_named: bool = True

    @property
    def starts_as_predictions(self) -> bool:
        """`predict` writes tags as path, labels, and then each tag's probability."""
        return self.header[:2] == ["path", "labels"]


def read_text_lines(table: Path) -> Generator[str, None, None]:
    """Yield each line with its ending."""
    yield from record_lines(table) if holds_records(table) else text_lines(table)


def read_rows(table: Path, separator: str, *, strict: bool = True) -> Generator[Row, None, None]:
    """Yield the first line number and the stripped cells of each row that is not empty."""
    line = first = 0 if holds_records(table) else 1  # The header of records is on no line of theirs.
    # Strict reading finds a quote that was left open, but it would also refuse spaces after a closed one.
    padding = re.compile(f'(?<!")" +(?=[{separator}\\r\\n]|$)')
    with closing(read_text_lines(table)) as texts:
        lines = (padding.sub('"', text) if '" ' in text else text for text in texts)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = reader.line_num + first
        except csv.Error as error:
            raise DataError(f"cannot read line {line} of {table}: {error}. Check the quotes on that line.") from error


def find_layout(table: Path, options: DataOptions) -> Layout:
    """Find the first row that is a header, or failing that a sample."""
    split_column = split_option(options.split_column)[0]
    chosen = {"path": options.path_column, "label": options.label_column or None, "split": split_column}
    starts: list[tuple[int, str, list[str]]] = []
    for separator in "," if holds_records(table) else _SEPARATORS:
        with closing(read_rows(table, separator, strict=False)) as rows:
            starts += [(line, separator, cells) for line, cells in islice(rows, _ROWS_BEFORE_HEADER)]
    if not starts:
        raise EmptyTableError(f"{table} is empty. It needs a header such as path,label and a row for each image.")
    starts.sort(key=lambda start: (start[0], -len(start[2])))
    header: tuple[int, str, list[str]] | None = None
    for line, separator, cells in starts:
        if (layout := _under_header(separator, line, cells, chosen)) and layout.label:
            return layout
        if len(cells) > 1 and any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
            # With unknown names above it, the label could be any column.
            above = [start for start in starts if start[0] < line and start[1] == separator]
            is_bare = not above or sum(map(bool, above[-1][2])) < 2
            # A row of units may lie between the header and the samples.
            with_path = [start for start in above if _columns(start[2], "path", options.path_column)]
            header = (with_path or above)[-1] if above else None
            if is_bare and not any(chosen.values()) and (layout := _bare(separator, line, cells)):
                return layout
            break
    line, separator, cells = header or _first_full_row(starts)
    # The targets may be columns of any name.
    if (layout := _under_header(separator, line, cells, chosen)) and not chosen["label"] and sum(map(bool, cells)) > 1:
        return layout
    for role, names in chosen.items():
        for name in _listed(cells, role, names):
            if name and not _columns(cells, role, name):
                raise missing_column(table, cells, role, name)
    if sum(map(bool, cells)) > 1 and (layout := _under_header(separator, line, cells, chosen, any_path=True)):
        return layout
    raise missing_column(table, cells, "label" if _columns(cells, "path", options.path_column) else "path")


def missing_column(table: Path, header: list[str], role: str, name: str | None = None, hint: str = "") -> DataError:
    """The error for a header that has no column for `role`, or none of the `name` that the user gave."""
    columns = f"Its header reads {first_few((repr(cell[:40]) for cell in header), 12)}."
    if name:
        return MissingColumnError(f"{table} has no column {name!r}. {columns}{suggest(name, header)}")
    return MissingColumnError(
        f"{table} has no {role} column. {columns} Call one of them {role!r}, or name it with the {role}_column option."
        + hint
    )


def name_words(name: str) -> str:
    """The words of a column's name, in lower case and joined by spaces: "imageID" gives "image id"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def plain_name(name: str) -> str:
    """A column's name as it is compared."""
    return re.sub(r"[\W_]+", "", name.casefold())


def usual_columns(header: list[str], role: str) -> list[int]:
    return _columns(header, role, None)


def _under_header(
    separator: str, line: int, cells: list[str], chosen: dict[str, ColumnOption], *, any_path: bool = False
) -> Layout | None:
    """The layout if `cells` are the header. They must have each column that the user named, and one for the paths."""
    found = {role: [_columns(cells, role, name) for name in _listed(cells, role, chosen[role])] for role in chosen}
    if not all(all(found[role]) for role in chosen if chosen[role]):
        return None
    path, label, split = (list(dict.fromkeys(chain.from_iterable(found[role]))) for role in chosen)
    is_path_named = bool(path)
    if any_path and not path and not any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells):
        path = [column for column, cell in enumerate(cells) if cell and column not in label + split]
    if not path:
        return None
    return Layout(separator, line + 1, cells, path, label, split, len(found["label"]), is_path_named=is_path_named)


def _first_full_row(starts: list[tuple[int, str, list[str]]]) -> tuple[int, str, list[str]]:
    """The header above rows that show no file name: the first row of the commonest shape that is no title."""
    full = [start for start in starts if sum(map(bool, start[2])) > 1]
    shapes = Counter((separator, len(cells)) for _, separator, cells in full)
    return max(full, key=lambda start: shapes[start[1], len(start[2])], default=starts[0])


def _listed(cells: list[str], role: str, names: ColumnOption) -> Sequence[str | None]:
    """The columns that an option names. On a command line, commas separate several."""
    if names is not None and not isinstance(names, str):
        return [str(name) for name in names]
    if role == "label" and names and "," in names and not _columns(cells, role, names):
        return [name.strip() for name in names.split(",")]
    return [names]


def _columns(cells: list[str], role: str, name: str | None) -> list[int]:
    if name is not None:
        exact = [column for column, cell in enumerate(cells) if cell == name]
        return exact or [column for column, cell in enumerate(cells) if cell and plain_name(cell) == plain_name(name)]
    usual = _USUAL_NAMES[role].split()
    spellings = {*usual, *(f"{word}s" for word in usual), *(["classes", "categories"] if role == "label" else [])}
    return [column for column, cell in enumerate(cells) if plain_name(cell) in spellings]


def _bare(separator: str, line: int, cells: list[str]) -> Layout | None:
    """The layout of a table without a header, if its first row leaves no doubt."""
    filled = [column for column, cell in enumerate(cells) if cell]
    path = [column for column in filled if cells[column].lower().endswith(IMAGE_SUFFIXES)]
    split = [column for column in filled if len(filled) == 3 and split_name(cells[column])]
    label = [column for column in filled if column not in path + split]
    if len(path) != 1 or len(label) != 1:
        return None
    header = [f"column {number}" for number in range(1, max(filled) + 2)]
    return Layout(separator, line, header, path, label, split, has_header=False)
