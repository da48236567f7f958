"""From the cells of the chosen columns to targets: one reader for each way in which tables hold them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import plain_name
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import read_flags
from visgraft.data.formats.label_table.numbers import LABELLED_ONLY, read_numbers
from visgraft.data.formats.label_table.tag_lists import split_tags
from visgraft.data.targets.class_column import class_list
from visgraft.data.targets.labels import ClassLabels
from visgraft.data.targets.tags import Tags
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import Values

Reader = Callable[[Cells, DataOptions], Targets]

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")
_WHOLE_NUMBER = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:[.,]0{1,2})?")


def class_cells(cells: Cells, options: DataOptions) -> Targets:
    """One column with a class in each cell."""
    names = _only_column(cells)
    if "" in names:
        hint = "" if options.task else " If it is an image without tags, pass --task multilabel."
        raise DataError(
            f"{cells.place(names.index(''))} has no label. Fill in such lines ({names.count('')} in all), or leave "
            f"them out with --format {LABELLED_ONLY}.{hint}"
        )
    if options.version > 1 and (spellings := _number_spellings(set(names), options.names)):
        names = [spellings.get(name, name) for name in names]
    _refuse_slips(cells, list(dict.fromkeys(names)), names.index)
    return ClassLabels.from_names(names, class_list(names))


def tag_cells(cells: Cells, options: DataOptions, listed: Sequence[str] = ()) -> Targets:
    """One column with any number of tags in each cell. The `listed` ones count even if no cell has them."""
    texts = _only_column(cells)
    lists = split_tags(texts, {*options.names, *listed})
    tags = list(dict.fromkeys(tag for each in lists.values() for tag in each))
    _refuse_slips(cells, tags, lambda tag: next(row for row, text in enumerate(texts) if tag in lists[text]))
    return Tags.from_names([lists[text] for text in texts], class_list([*tags, *listed]))


def flag_columns(cells: Cells, options: DataOptions) -> Targets:
    """A column for each class. They give class labels if each row has one class, and tags are not asked for."""
    tags = read_flags(cells, _column_names(cells, options.names))
    odd = next((row for row in range(len(tags)) if len(tags.of(row)) != 1), None)
    if odd is None and options.task != Tags.task:
        return ClassLabels(np.array([tags.of(row)[0] for row in range(len(tags))]), tags.names)
    if odd is not None and options.task == ClassLabels.task:
        raise DataError(
            f"{cells.place(odd)} has {len(tags.of(odd))} classes, so the task cannot be classify, which takes one an "
            "image. Correct the line, or pass --task multilabel."
        )
    return tags


def value_columns(cells: Cells, options: DataOptions) -> Targets:
    """A column for each target."""
    return Values(read_numbers(cells), _column_names(cells, options.names))


def _only_column(cells: Cells) -> list[str]:
    (texts,) = cells.columns.values()
    return [unguard(text) for text in texts]


def _number_spellings(names: set[str], known: Sequence[str]) -> dict[str, str]:
    """1 and 1.0 are one class: pandas writes the latter once a column has had a gap. A `known` spelling wins."""
    numbers = {name: parts[1] for name in (*names, *known) if (parts := _WHOLE_NUMBER.fullmatch(name))}
    preferred = {numbers[name]: name for name in sorted(numbers.keys() & names, key=len, reverse=True)}
    preferred |= {numbers[name]: name for name in known if name in numbers}
    return {name: preferred[numbers[name]] for name in names.difference(known) if name in numbers}


def _column_names(cells: Cells, known: Sequence[str]) -> list[str]:
    """The header's names, spelt as in `known` where only letter case or punctuation differs."""
    names = [cells.name(column) if cells.layout.has_header else "value" for column in cells.columns]
    exact = set(names).intersection(known)
    spellings = {plain_name(name): name for name in known if name not in exact}
    names = [name if name in exact else spellings.get(plain_name(name), name) for name in names]
    for name, count in Counter(class_list([name])[0] for name in names).items():
        if count > 1:
            raise DataError(f"{cells.table} has {count} columns called {name!r}. Give each its own name.")
    return [" ".join(name.split()) if _CONTROL_CHARACTER.search(name) else name for name in names]


def _refuse_slips(cells: Cells, names: list[str], row_of: Callable[[str], int]) -> None:
    """A slip such as "Cat" beside "cat" would make two classes. Single letters may differ by case on purpose."""
    spellings: dict[str, str] = {}
    for name in names:
        if _CONTROL_CHARACTER.search(name):
            raise DataError(
                f"{cells.place(row_of(name))} has the label {name!r:.80}. "
                "Take the line break or control character out of it."
            )
        other = spellings.setdefault(" ".join(name.casefold().split()), name)
        if other != name and len(name) > 1:
            raise DataError(
                f"{cells.table} has the class {other!r} on line {cells.lines[row_of(other)]} and {name!r} on line "
                f"{cells.lines[row_of(name)]}. Spell them alike, or give them clearly different names."
            )
