"""Lists with a path, a space and a label on each line, as Caffe and MMPretrain read them, and their class names."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import Layout, read_text_lines
from visgraft.data.formats.delimited.names import named_splits, words
from visgraft.data.formats.delimited.records import holds_records
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.list_lines import ENDING, FLAGS, NUMBERS, Form, find_form, one_word
from visgraft.data.formats.split_files import files_in
from visgraft.data.formats.tree import split_word
from visgraft.data.images.listing import IMAGE_SUFFIXES

_LINES_TRIED = 500
_NAMES_FILE = re.compile(r"class(es|names?)?|label(s|map)?|names?|categor(y|ies)|synsets?|wnids")
_NUMBERED = (
    re.compile(r"(?P<number>[0-9]{1,9})[\s:,;=]+(?P<name>.+)"),
    re.compile(r"(?P<name>.*[^\s:,;=])[\s:,;=]+(?P<number>[0-9]{1,9})"),
)


def is_path_list(file: Path) -> bool:
    return _form(file) is not None


def starts_with_paths(file: Path) -> bool:
    """Whether the first line is a path, a space and anything else."""
    endings = (ENDING.search(text) for text in _first_lines(file)[:1])
    return any(ending and ending.string[ending.end() :].startswith(" ") for ending in endings)


def read_path_list(file: Path, limit: int | None = None) -> Cells:
    """The list as a table of paths and labels. Titles above it and comments are passed over."""
    lines: list[int] = []
    paths, labels, split = [], [], _form(file) or one_word
    for line, text in _lines(file):
        if len(lines) == limit:
            break
        if not ENDING.search(text) and (text.startswith("#") or not (lines or split(text))):
            continue
        if (row := split(text) or ((text, "") if text.lower().endswith(IMAGE_SUFFIXES) else None)) is None:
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
    if width := flag_count(cells):
        labels = set(map(str, range(width)))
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
    if width and sorted(names) != list(range(width)):
        raise DataError(f"{cells.place(0)} has {width} flags, but {file} has {len(names)} names. Correct one of them.")
    for row, label in enumerate(() if width else cells.columns[1]):
        if label and int(label) not in names:
            raise DataError(
                f"{cells.place(row)} has the class number {label}, but {file} names only {min(names)} to {max(names)}. "
                "Correct the number, or add its name there."
            )
    # ImageNet has two classes called crane.
    counts = Counter(name.casefold() for name in names.values())
    return {str(n): name if counts[name.casefold()] == 1 else f"{name} ({n})" for n, name in sorted(names.items())}


def flag_count(cells: Cells) -> int:
    """How many flags a list has in place of a class, as PaddleClas's has. 0 if it has none."""
    flags = [text for text in cells.columns[1] if FLAGS.fullmatch(text)]
    return len(re.findall("[01]", flags[0])) if flags and len(flags) >= 0.75 * len(cells.lines) else 0


def with_one_number(cells: Cells, options: DataOptions) -> Cells:
    """Of several numbers on each line, as the class, species and breed of Oxford's pets, the one that was chosen."""
    texts = cells.columns[1]
    if not all(map(NUMBERS.fullmatch, texts)) or all(map(FLAGS.fullmatch, texts)):
        return cells
    columns = [f"column {number}" for number in range(2, min(len(text.split()) for text in texts) + 2)]
    named = options.label_column or ""
    if (chosen := named if isinstance(named, str) else ",".join(named)) in columns:
        return replace(cells, columns={0: cells.columns[0], 1: [text.split()[columns.index(chosen)] for text in texts]})
    if options.task in ("multilabel", "regress") and not chosen:
        return cells
    raise DataError(
        f"{cells.place(0)} has several numbers, {texts[0]!r}. Name the class's with the label_column option, as one of "
        f"{first_few(map(repr, columns))}, or pass --task multilabel or --task regress for all of them."
    )


def is_class_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 10


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    return ((line, text.strip()) for line, text in enumerate(read_text_lines(file), 1) if not text.isspace())


def _first_lines(file: Path) -> list[str]:
    return [text for _, text in islice(_lines(file), _LINES_TRIED)]


def _form(file: Path) -> Form | None:
    lines = [] if holds_records(file) else _first_lines(file)
    if file.suffix.lower() != ".txt" and not any(map(ENDING.search, lines)):
        return None
    return find_form(lines, is_for_a_split=split_word(file.stem) is not None)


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
        if ENDING.search(text):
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
