"""A table of boxes as cells with one box a row, however its file has them."""

import re
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from visgraft.core.errors import DataError
from visgraft.data.formats.box_table.classes import is_class_column
from visgraft.data.formats.delimited.box_cells import UNNAMED, Fields, boxes_in, listing_columns, unnamed_columns
from visgraft.data.formats.delimited.box_names import NUMBER, box_columns, is_box_cell
from visgraft.data.formats.delimited.cells import Cells, read_cells
from visgraft.data.formats.delimited.layout import Layout, find_layout, read_rows, read_text_lines
from visgraft.data.formats.format import DataOptions
from visgraft.data.formats.label_table.headers import holds_boxes
from visgraft.data.formats.label_table.numbers import MISSING
from visgraft.data.formats.label_table.tag_lists import written_list
from visgraft.data.images.listing import IMAGE_SUFFIXES
from visgraft.data.targets.boxes import Boxes

HEAD_ROWS = 100

_LISTED_BOX = rf"(?:{NUMBER.pattern},){{4}}[0-9]+"
_LIST_LINE = re.compile(rf"(?P<path>[^,]+?\.\w{{3,4}})(?P<boxes>(?:\s+{_LISTED_BOX})*)")


def box_rows(table: Path, options: DataOptions, limit: int | None = None) -> Cells | None:
    """Every column, or None if the table holds no boxes. With `limit`, only the first rows are read."""
    if any(match and match["boxes"] for _, _, match in islice(_list_lines(table), HEAD_ROWS)):
        return _read_list(table, limit)
    if layout := _bare_layout(table):
        return read_cells(table, layout, every_column=True, limit=limit)
    head = read_cells(table, find_layout(table, options), every_column=True, limit=HEAD_ROWS)
    if _gives_boxes(head, options):
        return head if limit else read_cells(table, head.layout, every_column=True)
    # The images of a video may begin with a long stretch of nothing.
    if not any(set(texts) == {"[]"} for texts in head.columns.values()):
        return None
    cells = read_cells(table, head.layout, every_column=True)
    return cells if _gives_boxes(cells, options) else None


def one_box_a_row(cells: Cells, options: DataOptions) -> Cells:
    """Cells that list boxes become rows, with a column for each of their numbers or fields."""
    listing = listing_columns(cells) or listing_columns(cells, is_asked=_is_asked(options))
    # An outline may stand beside the box around it.
    if box_columns({column: cells.name(column) for column in cells.columns}):
        listing = [each for each in listing if any(is_box_cell(cells.name(each), text) for text in cells.columns[each])]
    if len(listing) > 1:
        raise DataError(f"{cells.table} has boxes in both {cells.listed(listing)}. Keep one of these columns.")
    if not listing:
        return cells
    boxes = [_boxes_in(cells, listing[0], row) for row in range(len(cells.lines))]
    found = [(row, fields) for row, each in enumerate(boxes) for fields in each or [{}]]
    names = list(dict.fromkeys(name for _, fields in found for name in fields))
    if len(names) > HEAD_ROWS:
        raise DataError(f"the boxes in {cells.table} have over {HEAD_ROWS} fields. Keep those of a box and its class.")
    header = [*cells.layout.header, *names]
    # An image's width beside a cell that has the box's.
    for column, name in enumerate(cells.layout.header):
        header[column] = f"image {name}" if name.lower() in names else name
    counts = list(map(len, boxes))
    columns = {column: _for_each_box(cells, column, counts) for column in cells.columns if column != listing[0]}
    for column, name in enumerate(names, len(cells.layout.header)):
        columns[column] = [fields.get(name, "") for _, fields in found]
    path, label = ([each for each in role if each in columns] for role in (cells.layout.path, cells.layout.label))
    layout = replace(cells.layout, header=header, path=path, label=label)
    return Cells(cells.table, layout, [cells.lines[row] for row, _ in found], columns)


def _is_asked(options: DataOptions) -> bool:
    return options.task == Boxes.task or (options.format or "").startswith("boxes")


def _gives_boxes(cells: Cells, options: DataOptions) -> bool:
    if holds_boxes(cells):
        return True
    return _is_asked(options) and any(find(cells, is_asked=True) for find in (listing_columns, unnamed_columns))


def _boxes_in(cells: Cells, column: int, row: int) -> list[Fields]:
    text = cells.columns[column][row]
    if (boxes := [] if text.casefold() in MISSING else boxes_in(text)) is None:
        raise DataError(
            f"{cells.place(row)}: {text!r:.100} is no box. Write four numbers for each, as in [8, 4, 32, 16]."
        )
    return boxes


def _for_each_box(cells: Cells, column: int, counts: list[int]) -> list[str]:
    """A cell with an item for each of its row's boxes is dealt out among them. Any other holds for them all."""
    texts, dealt = cells.columns[column], []
    is_class = is_class_column(cells, column)
    is_path = column in cells.layout.path and cells.layout.is_path_named
    lists = {} if is_path else _items(texts, counts, is_class=is_class)
    for row, (text, count) in enumerate(zip(texts, counts, strict=True)):
        items = lists.get(text)
        if is_class and count and items is not None and len(items) != count:
            raise DataError(
                f"{cells.place(row)} has {count} boxes, and {len(items)} classes in {text!r:.80}. "
                "Give each box its class, in the same order."
            )
        dealt += items if items and len(items) == count else [text] * max(count, 1)
    return dealt


def _items(texts: list[str], counts: list[int], *, is_class: bool) -> dict[str, list[str]]:
    """Those of each cell that is a list. A comma or a space may be part of a name, so the counts must bear it out."""
    if written := {text: items for text in set(texts) if (items := written_list(text)) is not None}:
        return written
    rows = [(text, count) for text, count in zip(texts, counts, strict=True) if count]
    for separator in ";|, ":
        lists = {text: [part.strip() for part in text.split(separator) if part.strip()] for text in set(texts)}
        telling = [len(lists[text]) == count for text, count in rows if count > 1 or len(lists[text]) > 1]
        if max(map(len, lists.values())) < 2 or not telling:
            continue
        # "red car" and "blue bus" may be the classes of images with two boxes each.
        places = {place for items in lists.values() for place in enumerate(items)}
        is_shown = len({count for _, count in rows}) > 1 or len(places) > len({item for _, item in places})
        is_shown |= separator != " " or all(item.isdigit() for _, item in places)
        if (is_class and separator in ";|") or (is_shown and 2 * sum(telling) > len(telling)):
            return lists
    return {}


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
