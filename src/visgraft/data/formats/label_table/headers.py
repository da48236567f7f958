"""What a column's name says about its content."""

import re

from visgraft.data.formats.delimited.box_cells import listing_columns, unnamed_columns
from visgraft.data.formats.delimited.box_names import box_columns
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import name_words, plain_name
from visgraft.data.formats.label_table.numbers import number_counts

# These match a header's words, in lower case and joined by spaces.
TAG_LIST = re.compile(r"(image )?tags?")
ENDS_AS_LABEL = re.compile(r"(.* )?(labels?|class(es)?|categor(y|ies)|tags?|choices?)")
CLASS_NAME = re.compile(r"(class|category|species|breed|label ?(id|name)).*")
NEVER_A_TARGET = re.compile(r"|unnamed.*|index|level 0|(.* )?(id|idx|uid|uuid|k?fold)|is (valid|val|train|test)\w*")
NEVER_A_VALUE = re.compile(
    r"id .*|(.* )(no|nr|key|code)|(image|img|row|file|sample|frame|serial|line) ?(id|index|num|number)"
    r"|no|nr|key|row|group|batch|seed|zip|(zip|post)code|date|timestamp|sample weight|file ?size"
)
SIDE = re.compile(r"(image |img )?(width|height|w|h)")


def header_words(cells: Cells, column: int) -> str:
    return name_words(cells.name(column))


def holds_boxes(head: Cells) -> bool:
    """Whether a table's first rows give boxes: in four columns, or as four numbers in one."""
    if listing_columns(head):
        return True
    # Several points without a class are landmarks.
    if {"x3", "y3"} <= {plain_name(head.name(column)) for column in head.columns} and not head.layout.label:
        return False
    is_named = box_columns({column: head.name(column) for column in head.columns}) is not None
    return is_named or _has_object_rows(head) or bool(unnamed_columns(head))


def _has_object_rows(head: Cells) -> bool:
    """Whatever their names, four or five numbers that change among the rows of one image are a box."""
    if not head.layout.is_path_named or len(set(paths := head.columns[head.layout.path[0]])) == len(paths):
        return False
    changing = [
        column
        for column, texts in head.columns.items()
        if column not in head.layout.label
        and not NEVER_A_TARGET.fullmatch(header_words(head, column))
        and set(number_counts(texts) or ()) - {-1, 0, 1}
        and len(set(zip(paths, texts, strict=True))) > len(set(paths))
    ]
    return len(changing) in (4, 5)
