"""Boxes in the cells of a table, told by their content where no name gives them away."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.box_names import NUMBER, is_box_cell, is_box_name, is_coordinate
from visgraft.data.formats.delimited.cells import Cells
from visgraft.data.formats.delimited.layout import plain_name
from visgraft.data.formats.delimited.paths import find_paths
from visgraft.data.images.files import ImageFiles

# The names that four numbers get if their file gives them none.
UNNAMED = ["number 1", "number 2", "number 3", "number 4"]

Fields = dict[str, str]

_CORNERS = ["xmin", "ymin", "xmax", "ymax"]
_MAX_DEPTH = 6
_ROWS_TRIED = 100
_IMAGES_TRIED = 10
# Of the cells, or of the boxes in them. The others are slips, which the reader reports.
_MOST = 0.8
_TYPE = re.compile(r"np\.\w+\(([^()]*)\)|\b(?:array|tensor)(?=\()|, *dtype=[\w.]+|^POLYGON *")
_POINT = re.compile(rf"[\[(] *(?>{NUMBER.pattern})[, ]+(?>{NUMBER.pattern}) *[\])]")
_WORD = re.compile(r"[^\W\d][^\s,;:()\[\]]*")


def boxes_in(text: str) -> list[Fields] | None:
    """The fields of each box that a cell lists. None if its numbers are no boxes."""
    if not NUMBER.search(text):  # Such as [] or no_box.
        return []
    if ":" in text:
        return _with_fields(literal(text))
    if named := _with_classes(text.split()):
        return named
    if outlines := _outlines(text):
        return [_around(points) for points in outlines]
    text = _TYPE.sub(r"\1", text)
    groups = [NUMBER.findall(part) for part in re.split(r"[\])|]" if text.startswith(("[", "(")) else "[|]", text)]
    numbers = [number for group in groups for number in group]
    sizes = {len(NUMBER.findall(part)) for part in text.split(";")} if len(numbers) > 4 and ";" in text else set()
    if (sizes or set(map(len, groups))) - {0} in ({4}, {2}) and len(numbers) % 4 == 0:
        return [dict(zip(UNNAMED, numbers[start : start + 4], strict=True)) for start in range(0, len(numbers), 4)]
    return None


def literal(text: str) -> object:
    """JSON, or what pandas wrote for a Python list. Nothing is evaluated."""
    if re.search(rf"(?:[\[{{(]\s*){{{_MAX_DEPTH}}}", text) is None:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(_TYPE.sub(r"\1", text) if parse is ast.literal_eval else text)
    return None


def listing_columns(cells: Cells, *, is_asked: bool = False) -> list[int]:
    """The columns whose cells list boxes. Under an unknown name they must lie in their images, unless `is_asked`."""
    filled = {column: _first_rows(texts) for column, texts in cells.columns.items() if column not in cells.layout.split}
    texts = {column: [cells.columns[column][row] for row in rows] for column, rows in filled.items()}
    if named := [column for column in texts if any(is_box_cell(cells.name(column), each) for each in texts[column])]:
        return named
    paths = cells.layout.path if cells.layout.is_path_named else []
    found = []
    for column in (column for column in texts if column not in paths and column not in cells.layout.label):
        boxes = {row: each for row in filled[column] if (each := _plain_boxes(cells.columns[column][row]))}
        if boxes and len(boxes) >= _MOST * len(filled[column]) and (is_asked or _are_boxes(cells, boxes)):
            found.append(column)
    return found


def unnamed_columns(cells: Cells, *, is_asked: bool = False) -> list[int]:
    """The only four numbers in a row whose names tell nothing. They must be corners in pixels, unless `is_asked`."""
    rows = range(min(len(cells.lines), _ROWS_TRIED))

    def is_numeric(column: int) -> bool:
        texts = [text for text in cells.columns[column][:_ROWS_TRIED] if text]
        has_role = column in cells.layout.label or is_coordinate(name := cells.name(column))
        is_free = not has_role and not re.fullmatch(r"|unnamed.*|index|.*id", plain_name(name))
        return is_free and bool(texts) and all(map(NUMBER.fullmatch, texts))

    runs = [list(run) for is_run, run in groupby(sorted(cells.columns), is_numeric) if is_run]
    if len(runs := [run for run in runs if len(run) == 4]) != 1 or is_asked:
        return runs[0] if len(runs) == 1 else []
    texts = {row: [cells.columns[column][row] for column in runs[0]] for row in rows}
    boxes = {row: [dict(zip(_CORNERS, each, strict=True))] for row, each in texts.items() if all(each)}
    numbers = _numbers(boxes)
    are_corners = not (numbers % 1).any() and (numbers[:, 2:] > numbers[:, :2]).all()
    return runs[0] if boxes and cells.layout.label and are_corners and _lie_in_images(cells, boxes) else []


def _first_rows(texts: Sequence[str]) -> list[int]:
    rows = (row for row, text in enumerate(texts) if text != "[]" and NUMBER.search(text))
    return [row for row, _ in zip(rows, range(_ROWS_TRIED), strict=False)]


def _plain_boxes(text: str) -> list[Fields] | None:
    """Only from cells that hold nothing else, and never from points that enclose nothing, as landmarks."""
    if _with_classes(text.split()):
        return boxes_in(text)
    if re.search(r"[^-+.\deE\s,;|()\[\]]|\d-", _TYPE.sub(r"\1", text)):
        return None
    for points in _outlines(text):
        xs, ys = map(set, zip(*points, strict=True))
        if points[0] != points[-1] and not len(xs) == len(ys) == 2:
            return None
    return boxes_in(text)


def _are_boxes(cells: Cells, boxes: dict[int, list[Fields]]) -> bool:
    """Four numbers may also be flags, probabilities or values to predict, above all where they are the only target."""
    numbers = _numbers(boxes)
    if np.isin(numbers, (0, 1)).all() or np.allclose(numbers.sum(axis=1), 1, atol=0.02):
        return False
    paths = cells.columns[cells.layout.path[0]]
    are_objects = any(len(each) > 1 or list(each[0]) != UNNAMED for each in boxes.values())
    are_objects |= cells.layout.is_path_named and len(set(paths)) < len(paths)
    are_corners = (numbers[:, 2:] > numbers[:, :2]).all() and numbers.max() > 2
    is_sorted = (np.diff(numbers) > 0).all()  # As the numbers of four tags are.
    is_likely = are_objects or cells.layout.label or (are_corners and not is_sorted)
    return bool(is_likely) and _lie_in_images(cells, boxes)


def _numbers(boxes: dict[int, list[Fields]]) -> NDArray[np.float64]:
    return np.array([list(box.values())[:4] for each in boxes.values() for box in each], float).reshape(-1, 4)


def _lie_in_images(cells: Cells, boxes: dict[int, list[Fields]]) -> bool:
    """Whether the numbers could be corners, or a place and a size. Far smaller ones are some other measure."""
    some = {row: boxes[row] for row in list(boxes)[:: len(boxes) // _IMAGES_TRIED + 1]}
    numbers = _numbers(some)
    if numbers.max() > 2:
        try:
            images = ImageFiles(cells.table, *find_paths(cells)[1:])
            numbers /= np.tile([images.image_size(row)[::-1] for row, each in some.items() for _ in each], 2)
        except DataError:
            return False
    fit = ((numbers >= -0.02) & (numbers <= 1.02)).all(axis=1) & (numbers[:, 2:] > 0).all(axis=1)
    return bool(fit.mean() >= _MOST and numbers.max() > 0.2)


def _with_classes(parts: list[str]) -> list[Fields]:
    """A word before or after each four numbers, as in ImageNet's `n01440764 8 4 40 20`."""
    for at in (0, 4) if len(parts) % 5 == 0 else ():
        groups = [parts[start : start + 5] for start in range(0, len(parts), 5)]
        rows = [[*group[:at], *group[at + 1 :], group[at]] for group in groups]
        if all(all(map(NUMBER.fullmatch, row[:4])) and _WORD.fullmatch(row[4]) for row in rows):
            return [dict(zip([*UNNAMED, "class"], row, strict=True)) for row in rows]
    return []


def _outlines(text: str) -> list[list[tuple[float, float]]]:
    """Each list of more than two points, as Python writes it or as the POLYGON of WKT."""
    plain = _TYPE.sub(r"\1", text)
    if not text.startswith("POLYGON"):
        plain, count = _POINT.subn(lambda point: point[0][1:-1], plain)
        if 2 * count != len(NUMBER.findall(plain)):
            return []
    lists = [list(map(float, found)) for part in re.split(r"[\])]", plain) if (found := NUMBER.findall(part))]
    are_outlines = all(len(each) > 4 and len(each) % 2 == 0 for each in lists)
    return [list(zip(each[::2], each[1::2], strict=True)) for each in lists if are_outlines]


def _around(points: list[tuple[float, float]]) -> Fields:
    xs, ys = zip(*points, strict=True)
    return dict(zip(_CORNERS, (f"{number:f}" for number in (min(xs), min(ys), max(xs), max(ys))), strict=True))


def _with_fields(value: object) -> list[Fields] | None:
    """One object, a list of them, or one with a list for each field, as Hugging Face keeps boxes."""
    if isinstance(value, dict):
        lists = [each for each in value.values() if isinstance(each, list)]
        is_by_field = len(lists) == len(value) and len(set(map(len, lists))) == 1
        value = [dict(zip(value, each, strict=True)) for each in zip(*lists, strict=True)] if is_by_field else [value]
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return [dict(_fields(item)) for item in value]
    return None


def _fields(item: dict[object, object]) -> Iterator[tuple[str, str]]:
    for name, field in item.items():
        if isinstance(field, list | tuple) and len(field) == 4 and is_box_name(str(name)):
            yield from zip(UNNAMED, map(str, field), strict=True)
        else:  # Label Studio keeps a box's class in a list of one.
            yield str(name), str(field[0] if isinstance(field, list) and len(field) == 1 else field).strip()
