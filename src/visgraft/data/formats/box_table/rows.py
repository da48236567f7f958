"""A table of boxes as cells with one box a row, however its file has them."""

import ast
import json
import re
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.delimited.box_names import NUMBER, is_box_cell
from visgraft.data.formats.delimited.cells import Cells, read_cells
from visgraft.data.formats.delimited.layout import Layout, find_layout, read_rows, read_text_lines
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.headers import holds_boxes
from visgraft.data.formats.label_table.numbers import MISSING
from visgraft.data.images.listing import IMAGE_SUFFIXES

# The names that four numbers get if their file gives them none.
UNNAMED = ["number 1", "number 2", "number 3", "number 4"]
HEAD_ROWS = 100

_MAX_CELL_DEPTH = 6
_LISTED_BOX = rf"(?:{NUMBER.pattern},){{4}}[0-9]+"
_LIST_LINE = re.compile(rf"(?P<path>[^,]+?\.\w{{3,4}})(?P<boxes>(?:\s+{_LISTED_BOX})*)")


def box_rows(table: Path, options: DataOptions, limit: int | None = None) -> Cells | None:
    """Every column, or None if the table holds no boxes. With `limit`, only the first rows are read."""
    if any(match and match["boxes"] for _, _, match in islice(_list_lines(table), HEAD_ROWS)):
        return _read_list(table, limit)
    if layout := _bare_layout(table):
        return read_cells(table, layout, every_column=True, limit=limit)
    head = read_cells(table, find_layout(table, options), every_column=True, limit=HEAD_ROWS)
    if not holds_boxes(head):
        # The images of a video may begin with a long stretch of nothing.
        if not any(set(texts) == {"[]"} for texts in head.columns.values()):
            return None
        limit = None
    cells = head if limit else read_cells(table, head.layout, every_column=True)
    return cells if holds_boxes(head) or holds_boxes(cells) else None


def one_box_a_row(cells: Cells) -> Cells:
    """Cells that list boxes become rows, with a column for each of their numbers or fields."""
    listing = [
        column
        for column, texts in cells.columns.items()
        if any(is_box_cell(cells.name(column), text) for text in islice(filter(_has_digit, texts), HEAD_ROWS))
    ]
    if len(listing) > 1:
        raise DataError(f"{cells.table} has boxes in both {cells.listed(listing)}. Keep one of these columns.")
    if not listing:
        return cells
    found = [
        (row, fields)
        for row, text in enumerate(cells.columns[listing[0]])
        for fields in _boxes_in(text, cells.place(row)) or [{}]
    ]
    names = list(dict.fromkeys(name for _, fields in found for name in fields))
    if len(names) > HEAD_ROWS:
        raise DataError(f"the boxes in {cells.table} have over {HEAD_ROWS} fields. Keep those of a box and its class.")
    header = [*cells.layout.header, *names]
    # An image's width beside a cell that has the box's.
    for column, name in enumerate(cells.layout.header):
        header[column] = f"image {name}" if name.lower() in names else name
    columns = {column: [texts[row] for row, _ in found] for column, texts in cells.columns.items()}
    del columns[listing[0]]
    for column, name in enumerate(names, len(cells.layout.header)):
        columns[column] = [fields.get(name, "") for _, fields in found]
    path, label = ([each for each in role if each in columns] for role in (cells.layout.path, cells.layout.label))
    layout = replace(cells.layout, header=header, path=path, label=label)
    return Cells(cells.table, layout, [cells.lines[row] for row, _ in found], columns)


def _has_digit(text: str) -> bool:
    return NUMBER.search(text) is not None


def _boxes_in(text: str, place: str) -> list[dict[str, str]]:
    if text.casefold() in MISSING or not _has_digit(text):  # Such as [] or no_box.
        return []
    if ":" not in text:
        groups = [NUMBER.findall(part) for part in re.split(r"[\])|]" if text[0] in "[(" else "[|]", text)]
        numbers = [number for group in groups for number in group]
        sizes = {len(NUMBER.findall(part)) for part in text.split(";")} if len(numbers) > 4 and ";" in text else set()
        if (sizes or set(map(len, groups))) - {0} in ({4}, {2}) and len(numbers) % 4 == 0:
            return [dict(zip(UNNAMED, numbers[start:], strict=False)) for start in range(0, len(numbers), 4)]
    elif isinstance(value := _literal(text), list | dict):
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, dict) for item in items):
            return [{str(name): _text(field) for name, field in item.items()} for item in items]
    raise DataError(f"{place}: {text!r:.100} is no box. Write four numbers for each, as in [8, 4, 32, 16].")


def _literal(text: str) -> object:
    """JSON, or what pandas wrote for a Python list. Nothing is evaluated."""
    if re.search(rf"(?:[\[{{(]\s*){{{_MAX_CELL_DEPTH}}}", text) is None:
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(text)
    return None


def _text(field: object) -> str:
    """Label Studio keeps a box's class in a list of one."""
    return str(field[0] if isinstance(field, list) and len(field) == 1 else field).strip()


def _list_lines(table: Path) -> Iterable[tuple[int, str, re.Match[str] | None]]:
    with closing(read_text_lines(table)) as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip():
                yield number, text, _LIST_LINE.fullmatch(text)


def _read_list(table: Path, limit: int | None) -> Cells:
    """A path and then `x1,y1,x2,y2,class` for each box, as Keras's YOLO reads it."""
    lines, rows = [], []
    for number, text, match in islice(_list_lines(table), limit):
        if match is None:
            raise DataError(f"line {number} of {table} reads {text!r:.200}. Write a path and x1,y1,x2,y2,class there.")
        for box in match["boxes"].split() or [",,,,"]:
            lines.append(number)
            rows.append([match["path"], *box.split(",")])
    layout = Layout(" ", 1, ["path", "x1", "y1", "x2", "y2", "class"], [0], [5], [], has_header=False)
    return Cells(table, layout, lines, dict(enumerate(map(list, zip(*rows, strict=True)))))


def _bare_layout(table: Path) -> Layout | None:
    """That of a table without a header, whose rows have a path and a run of four numbers."""
    for separator in ",;\t| ":
        with closing(read_rows(table, separator, strict=False)) as every_row:
            rows = list(islice(every_row, HEAD_ROWS))
        # A title may stand above the rows, but a row of names is a header.
        start = next((n for n, (_, cells) in enumerate(rows) if len(cells) > 1 and any(map(_is_path, cells))), None)
        if start is None or (separator != " " and any(sum(map(bool, cells)) > 2 for _, cells in rows[:start])):
            continue
        width = max(len(cells) for _, cells in rows[start:])
        columns = [{each[n] for _, each in rows[start:] if n < len(each)} - {""} for n in range(width)]
        if header := _bare_header(columns):
            path, label = ([n for n, name in enumerate(header) if name == role] for role in ("path", "class"))
            return Layout(separator, rows[start][0], header, path, label, [], has_header=False)
    return None


def _bare_header(columns: list[set[str]]) -> list[str] | None:
    def kind(column: int) -> str:
        texts = columns[column]
        if any(map(_is_path, texts)):
            return "path"
        return (
            "number" if 2 * sum(bool(NUMBER.fullmatch(text.replace(",", "."))) for text in texts) > len(texts) else ""
        )

    runs = [(key, list(run)) for key, run in groupby((n for n, texts in enumerate(columns) if texts), kind)]
    numbers = [run for key, run in runs if key == "number"]
    names = {run[0]: "path" for key, run in runs if key == "path"}
    box = next((run for run in numbers if len(run) in (4, 5)), [])
    if len(names) != 1 or not box or all(columns[column] <= {"0", "1"} for column in box):
        return None
    if len(box) == 5:  # A class is a whole number, and has fewer values than a coordinate.
        label = min(box[::-4], key=lambda end: (not all(map(str.isdigit, columns[end])), len(columns[end])))
        names[label] = "class"
        box.remove(label)
    names |= dict(zip(box, UNNAMED, strict=True))
    for run in [run for run in numbers if len(run) == 2][:1]:
        names |= dict(zip(run, ("width", "height"), strict=True))
    return [names.get(column, f"column {column + 1}") for column in range(len(columns))]


def _is_path(text: str) -> bool:
    return text.lower().endswith(IMAGE_SUFFIXES)
