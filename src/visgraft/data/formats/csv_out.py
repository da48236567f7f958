"""Writing CSV that a spreadsheet can open without running anything in it."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

from visgraft.core.files import ODD_NAMES, PathLike, atomic_path
from visgraft.core.outputs import Output

# Text that already begins with apostrophes gets one more, so that reading can always take exactly one away.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")


def write_csv(target: Output | PathLike | TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Stream rows to an open text file, or atomically to a file as UTF-8. One that the user named is an `Output`.

    Text that a spreadsheet would take for a formula gets an apostrophe in front. Numbers stay as they are.
    """
    if isinstance(target, Output | str | os.PathLike):
        with (
            target.writing() if isinstance(target, Output) else atomic_path(target) as partial,
            partial.open("w", encoding="utf-8", errors=ODD_NAMES, newline="") as file,
        ):
            write_csv(file, header, rows)
        return
    writer = csv.writer(_LineFeeds(target))
    writer.writerow(map(_guard, header))
    writer.writerows(map(_guard, row) for row in rows)


def unguard(cell: str) -> str:
    """Take away the apostrophe that `write_csv` puts before a formula."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _guard(cell: object) -> object:
    if isinstance(cell, os.PathLike):
        cell = os.fspath(cell)
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


class _LineFeeds:
    """Ends rows with a line feed. Asking `csv` for that would stop it from quoting a carriage return in a cell."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, row: str) -> None:
        self._file.write(row.removesuffix("\r\n") + "\n")
