"""The cells of a label table, by column, with the line that each row came from."""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.layout import EmptyTableError, Layout, read_rows


@dataclass(frozen=True)
class Cells:
    """`columns` has those that may be needed, by their position in the header."""

    table: Path
    layout: Layout
    lines: list[int]
    columns: dict[int, list[str]]

    def name(self, column: int) -> str:
        return unguard(self.layout.header[column])

    def listed(self, columns: Iterable[int]) -> str:
        """The names of columns, for a message."""
        return first_few((repr(self.name(column)[:40]) for column in columns), 8)

    def place(self, row: int) -> str:
        return f"line {self.lines[row]} of {self.table}"

    def part(self, rows: Sequence[int], columns: Iterable[int]) -> "Cells":
        if len(rows) == len(self.lines):
            return replace(self, columns={column: self.columns[column] for column in columns})
        kept = {column: [self.columns[column][row] for row in rows] for column in columns}
        return replace(self, lines=[self.lines[row] for row in rows], columns=kept)

    def ambiguous(self, role: str, candidates: Iterable[int]) -> DataError:
        names = " and ".join(repr(self.name(column)) for column in list(candidates)[:8])
        return DataError(
            f"{self.table} has several columns that could hold the {role}, and they differ: {names}. "
            f"Choose one with the {role}_column option, or rename the others."
        )


def read_cells(
    table: Path, layout: Layout, *, every_column: bool, also: Sequence[int] = (), limit: int | None = None
) -> Cells:
    """Read the columns that the layout has a role for, and `also` those or all others, which a row may lack.

    With `limit`, only so many rows are read.
    """
    lines: list[int] = []
    with_roles, width = (*layout.path, *layout.label, *layout.split), len(layout.header)
    columns: dict[int, list[str]] = {each: [] for each in (range(width) if every_column else (*with_roles, *also))}
    needed = max(with_roles if layout.is_path_named else (0, *layout.label, *layout.split)) + 1
    paths = set(layout.path if layout.is_path_named else ())
    for line, cells in read_rows(table, layout.separator):
        # Tables that were joined with `cat` repeat their header.
        if line < layout.first_line or cells == layout.header:
            continue
        if len(lines) == limit:
            break
        if len(cells) < needed or any(cells[width:]):
            raise DataError(
                f"line {line} of {table} has {len(cells)} cells, not {width}. "
                f"Complete or remove the line, and put quotes around any cell that holds {layout.separator!r}."
            )
        cells += [""] * (width - len(cells))
        lines.append(line)
        for column, values in columns.items():
            values.append(cells[column] if column in paths else sys.intern(cells[column]))
    if not lines:
        raise EmptyTableError(f"{table} has a header but no rows. Add a row for each image.")
    return Cells(table, layout, lines, columns)
