"""A whole row of flags or numbers in one cell, as pandas writes a column of lists: [1, 0, 1] or [0.3 12.5]."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from visgraft.core.errors import DataError
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.flags import flag_value
from visgraft.data.formats.label_table.numbers import MISSING, number_counts
from visgraft.data.formats.label_table.readers import Reader, flag_columns, value_columns
from visgraft.data.formats.label_table.tag_lists import without_types
from visgraft.data.targets.targets import Targets
from visgraft.data.targets.values import unnamed_targets

_ITEM = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|true|false|nan", re.IGNORECASE)
# Of the filled cells. The reader names the first of the others.
_ENOUGH = 0.75


def vector_reader(cells: Cells, column: int, options: DataOptions) -> Reader | None:
    """None unless the column's cells are rows of one length, which cannot be lists of class numbers."""
    counts = Counter(text for text in cells.columns[column] if text.casefold() not in MISSING)
    if not counts or options.version == 1 or counts.keys() <= set(options.names):
        return None
    lists = {text: _items(text) for text in counts}
    width = _usual_width([lists[text] for text in counts.elements()])
    rows = {text: items for text, items in lists.items() if len(items) == width}
    # "1,5" and "1 500" are one number each.
    if not width or sum(map(counts.__getitem__, rows)) < _ENOUGH * counts.total() or number_counts(list(rows)):
        return None
    if options.task == "regress":
        return _value_vectors
    has_points = any("." in item for items in rows.values() for item in items)
    flags = {text: each for text, items in rows.items() if None not in (each := tuple(map(flag_value, items)))}
    # A stray 2 is a slip, but a stray 0.5 shows that the rest are values too.
    are_flags = sum(map(counts.__getitem__, flags)) >= (1 if has_points else _ENOUGH) * sum(
        map(counts.__getitem__, rows)
    )
    # A list of class numbers never repeats one, and keeps to one order.
    if are_flags and (len(flags) > 1 or any(len(set(each)) < width for each in flags.values())):
        is_one_hot = all(each.count(1) == 1 for each in flags.values())
        return _flag_vectors if options.task != "classify" or is_one_hot else None
    if options.task == "classify" or not has_points:
        return None
    if options.task is not None:
        raise DataError(
            f"the column {cells.listed([column])} of {cells.table} holds lists of {width} numbers that are not all "
            "0 or 1, so they are no tags. Correct them, or pass --task regress."
        )
    return _value_vectors


def _flag_vectors(cells: Cells, options: DataOptions) -> Targets:
    return flag_columns(_spread_out(cells, lambda width: list(map(str, range(width)))), options)


def named_flags(names: list[str]) -> Reader:
    """The reader of lists with a flag for each of these classes."""
    return lambda cells, options: flag_columns(_spread_out(cells, lambda _: names), options)


def _value_vectors(cells: Cells, options: DataOptions) -> Targets:
    return value_columns(_spread_out(cells, unnamed_targets), options)


def _spread_out(cells: Cells, names: Callable[[int], list[str]]) -> Cells:
    """The same table with a column for each place in the lists."""
    (texts,) = cells.columns.values()
    lists = {text: _items(text) for text in dict.fromkeys(texts)}
    width = _usual_width([lists[text] for text in texts])
    for text, items in lists.items():
        if not items or len(items) != width:
            raise DataError(
                f"{cells.place(texts.index(text))} has {text!r:.80}, where a list of {width or 'some'} numbers is due. "
                "Correct it, or remove the line."
            )
    layout = replace(cells.layout, header=names(width), has_header=True, separator=",")
    return replace(cells, layout=layout, columns={at: [lists[text][at] for text in texts] for at in range(width)})


def _usual_width(lists: Sequence[list[str]]) -> int:
    return Counter(map(len, lists)).most_common(1)[0][0]


def _items(text: str) -> list[str]:
    """Empty unless the text is a list of numbers. Without brackets, that takes two."""
    text = without_types(unguard(text))
    has_brackets = text[:1] + text[-1:] in ("[]", "()")
    inner = text[1:-1] if has_brackets else text
    separator = next((each for each in ";|," if each in inner), None)
    items = [item.strip() for item in inner.split(separator)]
    # In brackets, one number may be a class, or an accountant's minus.
    is_a_list = len(items) > 1 or (text.startswith("[") and "." in inner)
    return items if is_a_list and all(map(_ITEM.fullmatch, items)) else []
