"""The files that name the values or colours of masks, such as labelmap.txt, class_dict.csv or _classes.csv."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.text import text_lines
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.targets.class_maps import MAX_CLASSES
from visgraft.data.targets.legend import ClassList, Entry, read_colour

_FILE = re.compile(
    r"(?i)(_?((class(es)?|labels?|colou?rs?|names?|dict|map(ping)?|list|seg|codes|legend|palette|id2label)[ _-]?)+)"
    r"\d*\.(txt|csv|tsv|json|names)"
)
_NUMBER = re.compile(r"-?\d{1,9}(\.0+)?|\d(\.\d+)?[eE]\+?0?\d")
_CHANNELS = ("r|red", "g|green", "b|blue")
_VALUE = r"((pixel|gr[ae]y|class|label|mask) ?)?(value|id|idx|index|number|code)|pixel|gr[ae]y"
_NAME = r"((class|label|category) ?)?names?|class(es)?|labels?|category|title"
_COLOUR = r"(colou?r|rgb|hex).*"
_MAX_JSON_BYTES = 2**22

Row = tuple[str, list[str]]


def find_class_list(root: Path, files: Sequence[str]) -> ClassList | None:
    """What the lists among `files` say. Each split may have its own copy."""
    found = [each for file in files if _FILE.fullmatch(file.rpartition("/")[2]) and (each := _read(root / file))]
    # One with values or colours says more than one of bare names.
    found = [each for each in found if not each.is_bare] or found
    for other in found[1:]:
        if other.entries != found[0].entries:
            raise DataError(f"{found[0].source} and {other.source} list different classes. Keep one, or mend them.")
    return found[0] if found else None


def is_class_list(file: Path) -> bool:
    try:
        return file.is_file() and find_class_list(file.parent, [file.name]) is not None
    except DataError:
        return False


def _read(file: Path) -> ClassList | None:
    """None for a file of another kind, such as the labels of whole images."""
    rows = list(islice(_json_rows(file) if file.suffix.lower() == ".json" else _text_rows(file), MAX_CLASSES))
    if any(cell.lower().endswith(IMAGE_SUFFIXES) for _, cells in rows for cell in cells):
        return None
    first = next((number for number, (_, cells) in enumerate(rows) if any(map(_numbers, cells))), None)
    if first is None or (first > 3 and not _column(rows[first - 1][1], _NAME)):
        names = [", ".join(filter(None, cells)) for _, cells in rows] if rows[1:] else rows[0][1] if rows else []
        # labelme's first name stands for -1.
        has_extra = bool(names) and (names[0] == "__ignore__" or bool(_column(names[:1], r"(class )?names?|classes")))
        entries = [Entry(name) for name in names[has_extra:] if name]
    else:
        # A row that has lost its number must not pass for the header.
        first = next((at for at in range(first, 0, -1) if _column(rows[at - 1][1], f"{_NAME}|{_VALUE}")), first)
        header = rows[first - 1][1] if first else []
        entries = [_entry(f"{place} of {file}", cells, header) for place, cells in rows[first:]]
    is_of_classes = 2 * len({entry.name for entry in entries}) > len(entries)
    return ClassList(str(file), entries) if is_of_classes else None


def _text_rows(file: Path) -> Iterator[Row]:
    lines = [(number, line.strip()) for number, line in enumerate(islice(text_lines(file), MAX_CLASSES), 1)]
    lines = [(number, line) for number, line in lines if line and (line[0] != "#" or read_colour(line[:7]) is not None)]
    counts = {mark: sum(mark in line for _, line in lines) for mark in "\t;|:=,"}
    separator = max(counts, key=counts.__getitem__)
    # As in "road 1". A name may end in a number too, but hardly all do, unless they are otherwise the same.
    end_in_values = not counts[separator] and all(re.search(r"\s\d+$", line) for _, line in lines[1:])
    end_in_values &= len({line.rstrip("0123456789 ") for _, line in lines}) == len(lines)
    for number, line in lines:
        try:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error as error:
            raise DataError(f"cannot read line {number} of {file}: {error}. Give a class on each line.") from error
        # As in "64 128 64 Animal".
        spaced = [piece for cell in cells for piece in re.split(r"^((?:-?\d+\s+)+)(?=\D)", cell.strip())[-2:]]
        spaced = cells if counts[separator] and separator != "\t" else spaced
        if end_in_values and len(spaced) == 1:
            spaced = [name := line.rstrip("0123456789 "), line.removeprefix(name)]
        if any(cells := [cell.strip() for cell in spaced]):
            yield f"line {number}", cells


def _json_rows(file: Path) -> Iterator[Row]:
    try:
        content = json.loads("".join(text_lines(file))) if file.stat().st_size < _MAX_JSON_BYTES else None
    except (ValueError, RecursionError) as error:
        raise DataError(f"cannot read {file}: {error}. Mend it, or move it away.") from error
    if isinstance(content, dict):
        content = next((content[key] for key in ("id2label", "classes", "labels", "names") if key in content), content)
    if not isinstance(content, dict | list):
        return
    for number, each in enumerate(content.items() if isinstance(content, dict) else content, 1):
        *key, value = each if isinstance(each, tuple) else [each]
        if isinstance(value, dict) and number == 1:
            yield "the keys", [*("" for _ in key), *value]
        yield f"entry {number}", list(map(str, [*key, *(value.values() if isinstance(value, dict) else [value])]))


def _numbers(cell: str) -> list[int]:
    """Those of a cell that has nothing else. A colour gives three."""
    if (colour := read_colour(cell)) is not None:
        return list(colour.to_bytes(3))
    pieces = cell.replace(",", " ").split()
    return [int(float(piece)) for piece in pieces] if all(map(_NUMBER.fullmatch, pieces)) else []


def _column(header: Sequence[str], pattern: str) -> list[int]:
    return [at for at, name in enumerate(header) if re.fullmatch(pattern, re.sub("[ _-]+", " ", name.lower()))]


def _entry(place: str, cells: list[str], header: Sequence[str]) -> Entry:
    def under(*patterns: str) -> list[str]:
        return [cells[at] for pattern in patterns for at in _column(header, pattern)[:1] if at < len(cells)]

    texts = [cell for cell in (*under(".*name", _NAME), *cells) if cell and not _numbers(cell)]
    numbers = [number for cell in under(_VALUE, *_CHANNELS, _COLOUR) for number in _numbers(cell)]
    if len(numbers) not in (1, 3, 4) or len(header) < len(list(filter(None, cells))):
        groups = sorted(filter(None, map(_numbers, cells)), key=len)
        numbers = [number for group in groups for number in group]
    has_colour = len(numbers) in (3, 4) and all(0 <= each < 256 for each in numbers[-3:])
    if not texts or not (has_colour or len(numbers) == 1):
        raise DataError(
            f"{place} is not a class with its value or colour. Write it as `1,road` or `road,128,64,128`, or move the "
            "file away if it lists no classes."
        )
    colour = int.from_bytes(bytes(numbers[-3:])) if has_colour else None
    return Entry(texts[0], None if len(numbers) == 3 else numbers[0], colour)
