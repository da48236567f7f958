"""A competition's sample submission. It holds no labels, but its header shows which columns are the targets."""

from contextlib import suppress
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import find_layout, plain_name
from visgraft.data.formats.delimited.names import words
from visgraft.data.formats.format import NO_OPTIONS
from visgraft.data.formats.split_files import files_in


def is_submission(file: Path) -> bool:
    return any(word.startswith("submi") for word in words(file.stem))


def asked_columns(cells: Cells, free: list[int]) -> list[int]:
    """Those of the `free` columns that a submission beside the table asks for, if the table has them all."""
    names = {column: plain_name(cells.name(column)) for column in free}
    with suppress(DataError):
        for file in filter(is_submission, files_in(cells.table.parent, ".csv")):
            asked = set(map(plain_name, find_layout(file, NO_OPTIONS).header[1:])) - {""}
            if asked and asked <= set(names.values()):
                return [column for column, name in names.items() if name in asked]
    return []
