"""Which split each row of a label table is in."""

import re
from collections import Counter
from collections.abc import Sequence

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.names import is_plain_folder, named_splits, words
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_value
from visgraft.data.formats.label_table.numbers import number_counts
from visgraft.data.splits import split_name

_SPLIT_WORD = re.compile(r"(split|set|subset|partition|fold)s?")


def may_hold_splits(head: Cells, column: int) -> bool:
    """From a table's first rows, whether a column is worth reading for this."""
    is_named = any(map(_SPLIT_WORD.fullmatch, words(head.name(column))))
    return is_named or bool(_flagged_split(head, column)) or any(map(split_name, head.columns[column]))


def find_splits(cells: Cells, options: DataOptions) -> tuple[list[int], list[str]]:
    """The columns that give the splits, and each row's split. Both are empty if there is no such column."""
    # A column called "set" or "stage" may well hold something else.
    columns = [
        column
        for column in cells.layout.split
        if options.split_column is not None
        or any(map(split_name, set(cells.columns[column])))
        or (cells.name(column).lower() == "split" and any(cells.columns[column]) and not _is_a_tag(cells, column))
    ]
    if not columns and options.version > 1:
        taken = cells.layout.label + (cells.layout.path if cells.layout.is_path_named else [])
        free = [column for column in cells.columns if column not in taken]
        if not (columns := [column for column in free if _holds_splits(cells, column)]):
            return _from_flags(cells, free)
    if not columns:
        return [], []
    splits = [_read_splits(cells, columns[0])]
    if any(list(map(split_name, cells.columns[column])) != splits[0] for column in columns[1:]):
        raise cells.ambiguous("split", columns)
    return columns, splits[0]


def folder_split(key: str) -> str | None:
    """The split that the folders at the start of a path name, as in images/train/1.jpg."""
    for folder in key.split("/")[:-1]:
        if not is_plain_folder(folder):
            break
        if len(splits := named_splits(folder)) == 1:
            return splits.pop()
    return None


def splits_by_folder(keys: Sequence[str]) -> list[str]:
    """Each image's split, if all of them lie in train/ and the folders of other splits. Otherwise none."""
    of_folder = {folder: folder_split(f"{folder}/") for folder in {key.rpartition("/")[0] for key in keys}}
    found = set(of_folder.values())
    if None in found or "train" not in found or len(found) < 2:
        return []
    return [str(of_folder[key.rpartition("/")[0]]) for key in keys]


def _read_splits(cells: Cells, column: int) -> list[str]:
    splits = {text: split_name(text) for text in dict.fromkeys(cells.columns[column])}
    for text, split in splits.items():
        if split is None:
            raise DataError(
                f"{cells.place(cells.columns[column].index(text))} has the split {text!r:.80} in the column "
                f"{cells.listed([column])}. Write train, val or test."
            )
    return [str(splits[text]) for text in cells.columns[column]]


def _holds_splits(cells: Cells, column: int) -> bool:
    """Most cells name splits. Train beside other words is a vehicle, unless the column's name says otherwise."""
    counts = Counter(cells.columns[column])
    splits = {text: split for text in counts if (split := split_name(text))}
    if len(set(splits.values())) > 1:
        return 2 * sum(counts[text] for text in splits) > counts.total() - counts[""]
    name = cells.name(column)
    is_named = any(map(_SPLIT_WORD.fullmatch, words(name))) or len(named_splits(name)) > 1
    return is_named and len(counts) > len(splits) > 0


def _from_flags(cells: Cells, free: list[int]) -> tuple[list[int], list[str]]:
    """Columns such as is_test, or fastai's is_valid."""
    flagged = {column: split for column in free if (split := _flagged_split(cells, column))}
    # Beside is_bus, is_train is a tag.
    if any(words(cells.name(column))[:1] == ["is"] for column in free if column not in flagged):
        flagged = {column: split for column, split in flagged.items() if split != "train"}
    marked = {}
    for column, split in flagged.items():
        flags = {text: flag_value(text) if text else 0 for text in set(cells.columns[column])}
        rows = [row for row, text in enumerate(cells.columns[column]) if flags[text] == 1]
        # Where most rows are valid, the word means sound.
        most = len(cells.lines) / (2 if "valid" in words(cells.name(column)) else 1)
        if None not in flags.values() and 0 < len(rows) < most:
            marked[column] = split, rows
    if not marked:
        return [], []
    splits = ["test" if any(split == "train" for split, _ in marked.values()) else "train"] * len(cells.lines)
    for split, rows in sorted(marked.values(), key=lambda each: each[0] != "train"):
        for row in rows:
            splits[row] = split
    return list(marked), splits


def _flagged_split(cells: Cells, column: int) -> str | None:
    name = words(cells.name(column))
    return split_name(name[1]) if len(name) > 1 and name[0] == "is" and is_plain_folder(" ".join(name[1:])) else None


def _is_a_tag(cells: Cells, column: int) -> bool:
    return cells.layout.starts_as_predictions and not all(
        map(float.is_integer, number_counts(cells.columns[column]) or ())
    )
