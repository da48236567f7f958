"""Names for the numbers or codes that tables give as classes, from a file near them."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.layout import read_rows
from visgraft.data.formats.delimited.names import named_splits
from visgraft.data.formats.split_files import files_in, read_lines
from visgraft.data.images.listing import visible_entries

FIRST_NUMBERS = {"from-0": 0, "from-1": 1}

_BACKGROUND = re.compile(r"_*(background|bg)_*", re.IGNORECASE)
_NUMBERED = re.compile(r"([0-9]{1,6})(?:\s*[:,=]\s*|\s+)(\S.*)")
_MOST_FOLDERS = 30


def is_a_code(text: str) -> bool:
    return re.fullmatch(r"-?[\d.]*|/\w/\w+", text) is not None


def listed_names(table: Path, opened: Path, codes: set[str], used: set[str], chosen: Collection[str]) -> dict[str, str]:
    """From the nearest file that names all `codes` of a table. Those `used` in any split tell its first number."""
    for file in _files_near(table, opened) if codes and all(map(is_a_code, codes)) else ():
        numberings = []
        with suppress(DataError):
            numberings = _numberings(file, [FIRST_NUMBERS[each] for each in chosen if each in FIRST_NUMBERS])
        fitting = [names for names in numberings if used <= names.keys()]
        fitting = fitting or [names for names in numberings if codes <= names.keys()]
        if len(fitting) > 1:
            code = min(codes, key=int)
            raise DataError(
                f"no box in {table} has the class 0, so {code} may be {fitting[0][code]!r} or {fitting[1][code]!r} "
                f"in {file}. Pass --format boxes:from-0 if its first line is class 0, or --format boxes:from-1."
            )
        if fitting:
            return fitting[0]
    return {}


def _files_near(table: Path, opened: Path) -> Iterator[Path]:
    """From the table's folder up to the one that was `opened`, and in their subfolders that are no split's."""
    for home in [table.parent, *(folder for folder in table.parents[1:] if folder.is_relative_to(opened))]:
        inner = sorted(each.name for each in visible_entries(home) if each.is_dir() and not named_splits(each.name))
        for folder in [home, *(home / name for name in inner if len(inner) <= _MOST_FOLDERS)]:
            for file in files_in(folder, ".csv", "classes.txt", ".names"):
                if file != table and (file.suffix.lower() != ".csv" or "class" in file.name.lower()):
                    yield file


def _numberings(file: Path, firsts: list[int]) -> list[dict[str, str]]:
    """Each way in which a file may name codes. Only bare names, one a line, leave a doubt."""
    if file.suffix.lower() == ".csv":
        pairs = [row for _, row in read_rows(file, ",") if len(row) == 2]
        return [{code: name for pair in pairs for code, name in (pair, pair[::-1]) if is_a_code(code)}]
    lines = [line for _, line in read_lines(file)]
    # Lines such as "0 cat" carry their own numbers, unlike "10 euro".
    own = {int(match[1]): match[2] for match in map(_NUMBERED.fullmatch, lines) if match}
    if sorted(own) in ([*range(first, len(lines) + first)] for first in FIRST_NUMBERS.values()):
        return [{str(number): name for number, name in own.items()}]
    firsts = firsts or ([0] if _BACKGROUND.fullmatch(lines[0]) else [0, 1])
    return [{str(number): line for number, line in enumerate(lines, first)} for first in firsts]
