"""Lists with a path, a space and a label on each line, as Caffe and MMPretrain read them, and their class names."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import Layout, read_text_lines
from visgraft.data.formats.delimited.names import named_splits, words
from visgraft.data.formats.split_files import files_in
from visgraft.data.images.listing import IMAGE_SUFFIXES

_LINES_TRIED = 50
_ENDING = re.compile(rf"(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))})(?=[\s,;|\"']|$)", re.IGNORECASE)
# A second file name is a mask or an annotation.
_LABEL = re.compile(r"[\"']?\s+([^\s,;|\"]+)(?<!\.[a-z]{3})(?<!\.json)", re.IGNORECASE)
_ID_AND_NUMBER = re.compile(r"([^\s,;|]+) +(-?[0-9]+)")
_NAMES_FILE = re.compile(r"class(es|names?)?|label(s|map)?|names?|categor(y|ies)|synsets?|wnids")
_NUMBERED = (
    re.compile(r"(?P<number>[0-9]{1,9})[\s:,;=]+(?P<name>.+)"),
    re.compile(r"(?P<name>.*[^\s:,;=])[\s:,;=]+(?P<number>[0-9]{1,9})"),
)


def is_path_list(file: Path) -> bool:
    """Whether most of the first paths have a space and a label behind them. With a tab between, it is a table."""
    lines = _first_lines(file)
    if not any(map(_ENDING.search, lines)):
        return file.suffix.lower() == ".txt" and 2 * sum(_split(text) is not None for text in lines) > len(lines)
    lines = list(filter(_ENDING.search, lines))
    return 2 * sum("\t" not in text and _split(text) is not None for text in lines) > len(lines)


def starts_with_paths(file: Path) -> bool:
    """Whether the first line is a path, a space and anything else."""
    endings = (_ENDING.search(text) for text in _first_lines(file)[:1])
    return any(ending and ending.string[ending.end() :].startswith(" ") for ending in endings)


def read_path_list(file: Path, limit: int | None = None) -> Cells:
    """The list as a table of paths and labels. Titles above it and comments are passed over."""
    lines: list[int] = []
    paths, labels = [], []
    for line, text in _lines(file):
        if len(lines) == limit:
            break
        if not _ENDING.search(text) and (text.startswith("#") or not (lines or _split(text))):
            continue
        if (row := (text, "") if text.lower().endswith(IMAGE_SUFFIXES) else _split(text)) is None:
            raise DataError(
                f"line {line} of {file} reads {text!r:.200}. Write an image's path, a space and one label there."
            )
        if not text.startswith("# "):
            lines.append(line)
            paths.append(row[0])
            labels.append(sys.intern(row[1]))
    if "0" in labels:  # Beside classes that count from 0, -1 stands for none.
        labels = ["" if label == "-1" else label for label in labels]
    elif set(labels) == {"-1"}:
        labels = [""] * len(labels)
    if not lines:
        raise DataError(f"{file} lists no images. Add a line for each.")
    layout = Layout(" ", lines[0], ["path", "label"], [0], [1], [], has_header=False)
    return Cells(file, layout, lines, {0: paths, 1: labels})


def class_names(cells: Cells, root: Path) -> dict[str, str] | None:
    """The name of each class number, from a file beside the list or in `root`. None if there is no such file."""
    labels = set(cells.columns[1]) - {""}
    if not labels or not all(map(is_class_number, labels)):
        return None
    files = [file for file in _names_files(cells.table.parent, root) if file != cells.table]
    found = {file: lines for file in files if (lines := _read_names(file))}
    if not found:
        return None
    # One list alone may lack the first and the last class.
    lists = [file for file in files_in(cells.table.parent, cells.table.suffix.lower()) if named_splits(file.stem)]
    numbers = set(map(int, labels)).union(*map(_numbers_in, lists))
    by_file = {file: _by_number(names, numbers) for file, names in found.items()}
    fitting = {file: names for file, names in by_file.items() if set(map(int, labels)) <= names.keys()} or by_file
    # Caffe has both synsets.txt and synset_words.txt, and the names of another task beside them.
    file, names = min(fitting.items(), key=lambda item: (len(item[1]), -sum(map(len, item[1].values()))))
    for other, others in fitting.items():
        if len(others) == len(names) and not all(name in names.get(number, "") for number, name in others.items()):
            raise DataError(
                f"{first_few([file, other])} both name the classes of {cells.table}. Move one of them away."
            )
    for row, label in enumerate(cells.columns[1]):
        if label and int(label) not in names:
            raise DataError(
                f"{cells.place(row)} has the class number {label}, but {file} names only {min(names)} to {max(names)}. "
                "Correct the number, or add its name there."
            )
    # ImageNet has two classes called crane.
    counts = Counter(name.casefold() for name in names.values())
    return {str(n): name if counts[name.casefold()] == 1 else f"{name} ({n})" for n, name in sorted(names.items())}


def is_class_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    return ((line, text.strip()) for line, text in enumerate(read_text_lines(file), 1) if not text.isspace())


def _first_lines(file: Path) -> list[str]:
    return [text for _, text in islice(_lines(file), _LINES_TRIED)]


def _split(text: str) -> tuple[str, str] | None:
    """A path may hold spaces, so it ends where its extension does."""
    if (ending := _ENDING.search(text)) and (label := _LABEL.fullmatch(text, ending.end())):
        return text[: ending.end()].removeprefix(text[ending.end()].strip()), label[1]
    return (parts[1], parts[2]) if not ending and (parts := _ID_AND_NUMBER.fullmatch(text)) else None


def _numbers_in(file: Path) -> set[int]:
    with suppress(DataError):
        return {int(label) for label in set(read_path_list(file).columns[1]) if is_class_number(label)}
    return set()


def _names_files(*folders: Path) -> list[Path]:
    files = [file for folder in dict.fromkeys(folders) for file in files_in(folder, ".txt", ".names")]
    return list(filter(_names_classes, files))


def _names_classes(file: Path) -> bool:
    is_named = any(map(_NAMES_FILE.fullmatch, words(file.stem))) and not named_splits(file.stem)
    return is_named or file.suffix == ".names"


def _read_names(file: Path) -> list[str]:
    names = []
    for _, text in _lines(file):
        if _ENDING.search(text):
            return []
        names.append(" ".join(text.split()))
    return [] if all(map(is_class_number, names)) else names


def _by_number(lines: list[str], used: Collection[int]) -> dict[int, str]:
    """Lines that carry no numbers count from 0, unless the lists run from 1 to the last."""
    for pattern in _NUMBERED:
        names = {int(parts["number"]): parts["name"] for line in lines if (parts := pattern.fullmatch(line))}
        # "grade 1" and "grade 2" are names.
        if len(names) == len(lines) and min(names) <= min(used) and len(set(names.values())) > len(lines) / 2:
            return names
    return dict(enumerate(lines, int(0 not in used and len(lines) in used)))
