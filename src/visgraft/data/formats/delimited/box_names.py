"""Which columns of a table hold a box, as far as their names tell."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from visgraft.data.formats.delimited.layout import plain_name
from visgraft.data.formats.delimited.names import words

CORNERS, FROM_CORNER, FROM_CENTRE = "xyxy", "xywh", "cxcywh"
NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")

_CELL_NAME = re.compile("box|^bb$|^rect(angle)?s?$|^rois?$|xyxy|xywh|^coord(inate)?s$")
# What may stand before and after the word that matters, in a name without spaces or punctuation.
_OWNERS = {
    "box": "(?:b?box|bb|b(?:ou)?nd(?:ing)?box|roi|rect(?:angle)?|obj(?:ect)?|region|face|target|gt)",
    "image": "(?:im|img|image|orig|original|frame|pic|picture|photo)",
    "": "",
}
_UNIT = "(?:coord(?:inate)?|pos)?(?:px|pixels?|abs|rel|n|norm(?:ali[sz]ed)?|pct|percent)?"
_PLACES = {
    "near": "min|start|from|begin|tl|ul|(?:top|upper)left|lefttop",
    "far": "max|end|to|stop|br|lr|(?:bottom|lower)right|rightbottom",
    "centre": "c|ctr|cen|cent(?:er|re)|mid(?:dle)?",
}
_ROLES = {
    "left": "x?leftx?", "right": "x?rightx?", "top": "y?topy?", "bottom": "y?bottomy?",
    "x": "x", "y": "y", "width": "w|width", "height": "h|height",
    **{f"{axis}{number}": f"{axis}{number}" for axis in "xy" for number in range(5)},
    **{
        f"{place} {axis}": f"(?:{words})(?:corner)?{axis}|{axis}(?:{words})"
        for place, words in _PLACES.items()
        for axis in "xy"
    },
}  # fmt: skip
_PATTERNS = {
    owner: re.compile(start + _UNIT + "(?:(" + ")|(".join(_ROLES.values()) + "))" + _UNIT)
    for owner, start in _OWNERS.items()
}
# The roles of each way to write a box, and the conventions that they leave open. Those that say more come first.
_FORMS = [
    (("near x", "near y", "far x", "far y"), (CORNERS,)),
    (("left", "top", "right", "bottom"), (CORNERS,)),
    (("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"), ()),
    (("x0", "y0", "x1", "y1", "x2", "y2", "x3", "y3"), ()),
    (("x0", "y0", "x1", "y1"), (CORNERS,)),
    (("x1", "y1", "x2", "y2"), (CORNERS,)),
    (("x", "y", "x2", "y2"), (CORNERS,)),
    (("near x", "near y", "width", "height"), (FROM_CORNER,)),
    (("left", "top", "width", "height"), (FROM_CORNER,)),
    (("x0", "y0", "width", "height"), (FROM_CORNER,)),
    (("x1", "y1", "width", "height"), (FROM_CORNER,)),
    (("centre x", "centre y", "width", "height"), (FROM_CENTRE,)),
    (("x", "y", "width", "height"), (FROM_CORNER, FROM_CENTRE)),
]


class BoxColumns(NamedTuple):
    """Four `columns` in one of the `conventions`, or the eight of four points, which have none."""

    columns: list[int]
    conventions: tuple[str, ...]


def is_box_name(name: str) -> bool:
    return _CELL_NAME.search(plain_name(name)) is not None


def is_box_cell(name: str, text: str) -> bool:
    """Whether a cell lists the numbers of a box: under a name that says so, or with names of their own."""
    if not text.startswith(("[", "{")) or ":" not in text:
        return is_box_name(name) and len(NUMBER.findall(text[:2000])) >= 4
    fields = re.findall(r"""["'](\w+)["']\s*:\s*([\[(]?)""", text[:2000])
    has_list = any(bracket and is_box_name(field) for field, bracket in fields)
    return has_list or box_columns({number: field for number, (field, _) in enumerate(fields)}) is not None


def box_columns(names: Mapping[int, str]) -> BoxColumns | None:
    """By their own names, or else without words that they share, as car_xmin and car_ymin do."""
    if found := _first_form({**_roles(names, ""), **_roles(names, "box")}):
        return found
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for column, name in names.items():
        parts = words(name[:60])
        for cut in range(1, len(parts)):
            groups[" ".join(parts[:cut]) + " "][column] = "".join(parts[cut:])
            groups[" " + " ".join(parts[cut:])][column] = "".join(parts[:cut])
    return next(filter(None, (_first_form(_roles(group, "")) for group in groups.values() if len(group) >= 4)), None)


def size_columns(names: Mapping[int, str]) -> list[int]:
    """Those of `names` that may give the image's height and width. Empty unless there are both."""
    roles = {**_roles(names, ""), **_roles(names, "image")}
    return [roles["height"], roles["width"]] if roles.keys() >= {"height", "width"} else []


def is_coordinate(name: str) -> bool:
    return any(_roles({0: name}, owner) for owner in _OWNERS)


def _first_form(roles: Mapping[str, int]) -> BoxColumns | None:
    for wanted, conventions in _FORMS:
        if roles.keys() >= set(wanted):
            return BoxColumns([roles[role] for role in wanted], conventions)
    return None


def _roles(names: Mapping[int, str], owner: str) -> dict[str, int]:
    """Of two columns the shorter name wins: beside w and h, width and height are the image's."""
    roles: dict[str, int] = {}
    for column in sorted(names, key=lambda column: len(names[column])):
        if match := _PATTERNS[owner].fullmatch(plain_name(names[column][:60])):
            roles.setdefault([*_ROLES][(match.lastindex or 1) - 1], column)
    return roles
