"""Columns that say of each image whether it has a tag."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.targets.class_column import class_list
from visgraft.data.targets.tags import Tags

_YES = ("true", "t", "yes", "y", "x", "\u2713", "\u2714", "wahr", "vrai", "ja", "oui")
_NO = ("false", "f", "no", "n", "-", "falsch", "faux", "nein", "non")
_WORDS = dict.fromkeys(_YES, 1) | dict.fromkeys(_NO, 0)


def flag_share(texts: Sequence[str]) -> float:
    """The share of a column's filled cells that say yes or no. It is 0 for an empty column."""
    counts = Counter(filter(None, texts))
    # "F" and "M" are no flags.
    if len(counts) == 2 and sum(flag_value(text) is None and text.isalpha() for text in counts) == 1 == max(
        map(len, counts)
    ):
        return 0
    return sum(count for text, count in counts.items() if flag_value(text) is not None) / max(counts.total(), 1)


def is_one_hot(cells: Cells, columns: Sequence[int]) -> bool:
    """Whether every row says yes in just one of these columns."""
    return bool((np.sum([_says_yes(cells.columns[column]) for column in columns], axis=0) == 1).all())


def unlabelled_column(cells: Cells, columns: Sequence[int]) -> int | None:
    """Roboflow marks the images that nobody has labelled in a column like those of the classes."""
    for column in columns:
        if len(columns) > 1 and cells.name(column).casefold() in ("unlabeled", "unlabelled"):
            marked = _says_yes(cells.columns[column])
            if not any((marked & _says_yes(cells.columns[other])).any() for other in columns if other != column):
                return column
    return None


def read_flags(cells: Cells, names: Sequence[str]) -> Tags:
    """The tags of each row. `names` has one for each column."""
    classes = class_list(names)
    flags = {text: flag_value(text) for texts in cells.columns.values() for text in set(texts)}
    # CelebA writes -1 for no. Beside zeros it means "not known".
    if 0 in flags.values():
        flags = {text: None if flag == -1 else flag for text, flag in flags.items()}
    tags: list[list[str]] = [[] for _ in cells.lines]
    for name, (column, texts) in zip(names, cells.columns.items(), strict=True):
        distinct = dict.fromkeys(texts)
        says_no = any(flags[text] in (0, -1) for text in distinct)
        for text in distinct:
            if flags[text] is None and (text or says_no):
                raise DataError(
                    f"{cells.place(texts.index(text))}: the tag {cells.name(column)!r} is "
                    f"{f'{text!r:.80}' if text else 'missing'}. Write 0 or 1 there, or remove the line. "
                    "If the column is no tag, name those that are with the label_column option, or pass --task regress."
                )
        for row in np.flatnonzero(_says_yes(texts)).tolist():
            tags[row].append(name)
    return Tags.from_names(tags, classes)


def _says_yes(texts: Sequence[str]) -> NDArray[np.bool_]:
    yes = {text for text in set(texts) if flag_value(text) == 1}
    return np.fromiter(map(yes.__contains__, texts), bool)


def flag_value(text: str) -> int | None:
    """1 for yes, 0 or -1 for no."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return _WORDS.get(text.casefold())
    return int(number) if number in (-1, 0, 1) and not text.endswith(",000") else None
