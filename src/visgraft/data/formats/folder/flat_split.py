"""The classes of a split that has no class folders, from a list that lies with it, as in Tiny ImageNet's val/."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from visgraft.core.errors import DataError, suggest
from visgraft.data.formats.split_files import read_lines
from visgraft.data.formats.tree import Tree, split_word
from visgraft.data.targets.class_column import spelling_key

_SUFFIXES = (".txt", ".csv", ".tsv", ".tab")
_MAX_LISTS = 10
# Kaggle's ImageNet has the class before each of its boxes.
_BOXES_OF_ONE_CLASS = re.compile(r"^(\S+)(?: [\d.]+){4}(?: \1(?: [\d.]+){4})*$")


def listed_classes(
    root: Path, split: str, folder: Tree, files: Sequence[str], classes: Collection[str]
) -> tuple[str, dict[str, str]] | None:
    """The list, and the class of each image in it. It is known by two columns: the images' names, and `classes`."""
    lists = [file for file in files if file.lower().endswith(_SUFFIXES) and _belongs(file, split, folder)]
    if len(lists) > _MAX_LISTS:  # These are one an image, and no lists.
        return None
    names = [(name, key) for key in folder.own for name in _names_of(key)]
    counts = Counter(name for name, _ in names)
    images = {name: key for name, key in names if counts[name] == 1}
    found = [(file, labels) for file in lists if (labels := _read(root / file, images, classes))]
    for file, labels in found:
        if labels != found[0][1]:
            raise DataError(f"{root / found[0][0]} and {file} give the {split} images different classes. Move one.")
    return found[0] if found else None


def _belongs(file: str, split: str, folder: Tree) -> bool:
    word = split_word(name := file.rpartition("/")[2])
    # A competition's sample of an answer holds made-up classes.
    return "submission" not in name.lower() and (file.startswith(folder.path) or bool(word and word.split == split))


def _names_of(key: str) -> set[str]:
    name = key.rpartition("/")[2]
    return {name, name.rsplit(".", 1)[0]}


def _read(path: Path, images: dict[str, str], classes: Collection[str]) -> dict[str, str]:
    rows = list(_rows(path))
    known = set(map(spelling_key, classes))
    named = Counter(column for _, cells in rows for column, cell in enumerate(cells) if _file_name(cell) in images)
    if not named:
        return {}
    image_column = named.most_common(1)[0][0]
    rows = [(line, cells) for line, cells in rows if _file_name(_cell(cells, image_column)) in images]
    hits = Counter(
        column
        for _, cells in rows
        for column, cell in enumerate(cells)
        if column != image_column and spelling_key(cell) in known
    )
    columns = [column for column, count in hits.items() if count == max(hits.values()) and 2 * count >= len(rows)]
    if len({tuple(_cell(cells, column) for _, cells in rows) for column in columns}) > 1:
        numbers = " and ".join(str(column + 1) for column in sorted(columns))
        raise DataError(f"columns {numbers} of {path} could each be the class. Keep one of them.")
    labels: dict[str, str] = {}
    for line, cells in rows if columns else ():
        key, name = images[_file_name(cells[image_column])], _cell(cells, columns[0])
        if spelling_key(name) not in known:
            raise DataError(
                f"{path}, line {line}: no training folder is called {name!r}.{suggest(name, classes)} "
                "Correct the class, or remove the line."
            )
        if labels.setdefault(key, name) != name:
            raise DataError(f"{path}, line {line}: {key} is {name!r} here and {labels[key]!r} above. Keep one line.")
    return labels


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    lines = list(read_lines(path))
    separator = next((each for each in "\t;|," if 2 * sum(each in line for _, line in lines) > len(lines)), " ")
    try:
        for number, line in lines:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield number, [_BOXES_OF_ONE_CLASS.sub(r"\1", cell.strip()) for cell in cells]
    except csv.Error as error:
        raise DataError(f"cannot read {path}, line {number}: {error}. Mend it, or move the file away.") from error


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _file_name(cell: str) -> str:
    return cell.replace("\\", "/").rpartition("/")[2]
