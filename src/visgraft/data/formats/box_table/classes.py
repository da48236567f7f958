"""The class of each box in a table."""

import re
from collections.abc import Sequence

from visgraft.core.errors import DataError
from visgraft.data.formats.box_table.names import is_a_code
from visgraft.data.formats.csv_out import unguard
from visgraft.data.formats.delimited.box_cells import literal
from visgraft.data.formats.delimited.box_names import is_coordinate
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.label_table.headers import header_words
from visgraft.data.formats.label_table.numbers import MISSING, number_counts
from visgraft.data.formats.label_table.tag_lists import written_list

ONE_CLASS = "one-class"
ANY_OBJECT = "object"

_CLASS_WORD = re.compile(r"(.* )?(\w*labels?|class(es)?|cls|cat|categor(y|ies)|tags?|species)( (name|id|idx|index))?")
_ABOUT_THE_IMAGE = re.compile(
    r"(.* )?(source|domain|id|url|uri|path|file|folder|video|sequence|camera|date|time|at|annotator|user|licen[cs]e)"
    r"( name)?"
)


def is_class_column(cells: Cells, column: int) -> bool:
    """As far as its name tells."""
    if cells.layout.label:
        return column in cells.layout.label
    return _CLASS_WORD.fullmatch(header_words(cells, column)) is not None


def class_cells(cells: Cells, taken: Sequence[int], keys: Sequence[str], rows: Sequence[int]) -> list[str]:
    """The class in each of the `rows` that have a box. The columns that are `taken` hold something else."""
    free = {
        column: _unwrapped([cells.columns[column][row] for row in rows])
        for column in cells.columns
        if column not in taken and not is_coordinate(cells.name(column))
    }
    columns = [column for column in cells.layout.label if column in free]
    columns = columns or [column for column in free if _CLASS_WORD.fullmatch(header_words(cells, column))]
    columns = columns or _by_content(cells, free, [keys[row] for row in rows])
    if not columns:
        return [ANY_OBJECT] * len(rows)
    combinations = len(set(zip(*(free[column] for column in columns), strict=True)))
    if any(len(set(free[column])) != combinations for column in columns):
        raise cells.ambiguous("label", columns)
    # Of a code and a name that say the same, the name.
    texts = min((free[column] for column in columns), key=lambda texts: all(map(is_a_code, set(texts))))
    names = {text: re.sub(r"^([0-9]+)\.0+$", r"\1", unguard(text)) for text in dict.fromkeys(texts)}
    for text in names:
        if text.casefold() in MISSING - {"none", "-", "?"}:
            raise DataError(f"{cells.place(rows[texts.index(text)])} has a box of class {text!r}. Give it a class.")
        if text.startswith("{") or len(written_list(text) or ()) > 1:
            raise DataError(
                f"{cells.place(rows[texts.index(text)])} has {text!r:.80} as the class of one box. Give it one name."
            )
    return [names[text] for text in texts]


def _unwrapped(texts: list[str]) -> list[str]:
    """A list of one item stands for that item, and so does an object of one field, as VIA writes a class."""
    inner = {}
    for text in {text for text in texts if text.startswith(("[", "{"))}:
        items = list(value.values()) if isinstance(value := literal(text), dict) else value
        if isinstance(items, list) and len(items) < 2:
            inner[text] = "".join(map(str, items)).strip()
    return [inner.get(text, text) for text in texts] if inner else texts


def _by_content(cells: Cells, free: dict[int, list[str]], keys: list[str]) -> list[int]:
    """Words that differ among the boxes of one image are classes. Those that never do may describe the image."""
    worded = [
        column
        for column, texts in free.items()
        if any(texts) and not number_counts(texts) and not _ABOUT_THE_IMAGE.fullmatch(header_words(cells, column))
    ]
    if not cells.layout.has_header:
        return worded
    varied = [column for column in worded if len(set(free[column])) > 1]
    of_boxes = [column for column in varied if len(set(zip(keys, free[column], strict=True))) > len(set(keys))]
    if varied and (len(of_boxes) != 1 or any(text.startswith("{") for text in free[of_boxes[0]])):
        raise DataError(
            f"{cells.table} has no column called class or label. If {cells.listed(varied)} holds the classes, name it "
            f"with the label_column option. If all boxes are of one class, pass --format boxes:{ONE_CLASS}."
        )
    return of_boxes
