"""What a column's name says about its content."""

import re

from visgraft.data.formats.delimited.box_names import box_columns, is_box_cell
from visgraft.data.formats.delimited.cells import Cells

# These match a header's words, in lower case and joined by spaces.
TAG_LIST = re.compile(r"(image )?tags?")
CLASS_NAME = re.compile(r"(class|category|species|breed|label ?(id|name)).*")
NEVER_A_TARGET = re.compile(r"|unnamed.*|index|level 0|(.* )?(id|idx|uid|uuid|k?fold)|is (valid|val|train|test)\w*")
NEVER_A_VALUE = re.compile(
    r"id .*|(.* )(no|nr|key|code)|(image|img|row|file|sample|frame|serial|line) ?(id|index|num|number)"
    r"|no|nr|key|row|group|batch|seed|zip|(zip|post)code|date|timestamp|sample weight|file ?size"
)
SIDE = re.compile(r"(image |img )?(width|height|w|h)")
_CORNER = re.compile(r"[xy](min|max|[012]|center|centre|c)|(min|max|center|centre|c|box|bbox)[xy]")


def header_words(cells: Cells, column: int) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", cells.name(column)))).casefold()


def holds_boxes(head: Cells) -> bool:
    """Whether a table's first rows give boxes: in four columns, or as four numbers in one."""
    names = {column: header_words(head, column) for column in head.columns}
    if any(is_box_cell(head.name(column), text) for column, texts in head.columns.items() for text in set(texts)):
        return True
    ends = {"".join(name.split()[start:]) for name in names.values() for start in (-2, -1)}
    # Several points without a class are landmarks.
    if {"x3", "y3"} <= ends and not head.layout.label:
        return False
    if box_columns({column: head.name(column) for column in head.columns}):
        return True
    corners = {end for end in ends if _CORNER.fullmatch(end)}
    # In front of a point, they are the size of the image.
    order = [name.split()[-1] for name in names.values() if name]
    sizes = ends if "x" not in order else set(order[order.index("x") :])
    has_size = bool(sizes & {"w", "width"} and sizes & {"h", "height"})
    has_place = len(corners) >= 2 or {"x", "y"} <= ends or {"left", "top"} <= ends
    return len(corners) >= 4 or {"left", "top", "right", "bottom"} <= ends or (has_place and has_size)
