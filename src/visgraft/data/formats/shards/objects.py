"""Boxes in a column such as `objects.bbox`, whose files never say what its four numbers mean."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import DataError, first_few
from visgraft.data.formats.box_table.geometry import CONVENTIONS, as_corners
from visgraft.data.formats.shards.cells import class_name, names_of
from visgraft.data.formats.shards.columns import is_label_name, last_name
from visgraft.data.formats.shards.shard import ShardImages
from visgraft.data.images.header import Size
from visgraft.data.targets.annotation import AnnotationTable, is_set
from visgraft.data.targets.boxes import Boxes

_IMAGES_TRIED = 500
_MOST_MISFITS = 0.05

_Numbers = NDArray[np.float64]


def read_boxes(images: ShardImages, column: str, format_name: str, order: str) -> tuple[Boxes | None, NDArray[np.intp]]:
    """The boxes of the images that have a list of them, if an empty one, and the indices of those images.

    `order` is the meaning that the user gave to the numbers, or empty.
    """
    parent = column[: column.rfind(".") + 1]
    siblings = [each for each in images.shards[0].columns if each[: each.rfind(".") + 1] == parent]
    by_name = {last_name(each).replace(" ", ""): each for each in siblings}
    boxes = {row: _numbers(cell, images, row) for row, cell in enumerate(images.cells(column)) if cell is not None}
    if not any(map(len, boxes.values())):
        return None, np.zeros(0, np.intp)
    label = _class_column(images, siblings)
    names, areas, crowds = (
        _one_a_box(images, each, boxes) for each in (label, by_name.get("area"), by_name.get("iscrowd"))
    )
    are_shares = max(each.max(initial=0) for each in boxes.values()) <= 2
    order = order or _only_order(images, column, format_name, boxes, areas, are_shares=are_shares)
    declared, table = images.declared(label) if label else [], AnnotationTable()
    for row, numbers in boxes.items():
        place = images.location(row)
        size = images.image_size(row) if are_shares and len(numbers) else (0, 0)
        table.add_image(place, *size)
        corners = as_corners(numbers, order) * (np.tile(size[::-1], 2) if are_shares else 1)
        for box, name, crowd in zip(corners.tolist(), names[row], crowds[row], strict=True):
            if label and name is None:
                raise DataError(f"{place} has a box without a class in {label!r}. Give it one, or remove the box.")
            table.add_box(
                place, str(name) if declared else class_name(name) if label else "object", box, crowd=is_set(crowd)
            )
    classes = names_of(set(table.names.first_places), declared)
    return Boxes.from_table(table, classes, images.source), np.array(list(boxes), np.intp)


def _numbers(cell: object, images: ShardImages, row: int) -> _Numbers:
    with suppress(TypeError, ValueError, OverflowError):
        numbers = np.array(cell, np.float64)
        if numbers.shape in ((0,), (len(numbers), 4)) and np.isfinite(numbers).all():
            return numbers.reshape(-1, 4)
    raise DataError(f"{images.location(row)} has the boxes {cell!r:.80}. Each must be a list of four numbers.")


def _class_column(images: ShardImages, siblings: list[str]) -> str | None:
    """Of those with a list in each row: a declared one, else one of names, else one of numbers."""
    first, ranks = images.shards[0], {}
    for column in siblings:
        if first.columns[column] or is_label_name(column) or last_name(column) in ("name", "names"):
            items = [item for cell in first.cells(column) if isinstance(cell, list) for item in cell[:1]]
            if items and not isinstance(items[0], list):
                ranks[column] = (bool(first.columns[column]), is_label_name(column), isinstance(items[0], str))
    best = [column for column, rank in ranks.items() if rank == max(ranks.values())]
    if len(best) > 1:
        raise DataError(f"{first.path} gives its boxes several classes: {first_few(map(repr, best))}. Keep only one.")
    return best[0] if best else None


def _one_a_box(images: ShardImages, column: str | None, boxes: dict[int, _Numbers]) -> dict[int, list[object]]:
    if column is None:
        return {row: [None] * len(numbers) for row, numbers in boxes.items()}
    cells, lists = images.cells(column), {}
    for row, numbers in boxes.items():
        cell = cells[row] or []
        if not isinstance(cell, list) or len(cell) != len(numbers):
            raise DataError(
                f"{images.location(row)} has {len(numbers)} boxes, but {cell!r:.60} for {column!r}. Give one for each."
            )
        lists[row] = cell
    return lists


def _only_order(
    images: ShardImages,
    column: str,
    format_name: str,
    boxes: dict[int, _Numbers],
    areas: dict[int, list[object]],
    *,
    are_shares: bool,
) -> str:
    """The one order under which the boxes lie in their images, and have the areas that are stated."""
    rows = [row for row, numbers in boxes.items() if len(numbers)]
    sizes: dict[int, Size] = {}
    for row in rows[:: len(rows) // _IMAGES_TRIED + 1]:
        with suppress(DataError):  # The check of the images reports it.
            sizes[row] = (1, 1) if are_shares else images.image_size(row)
    sizes = sizes or {rows[0]: images.image_size(rows[0])}
    numbers = np.concatenate([boxes[row] for row in sizes])
    limits = np.concatenate([np.tile(sizes[row][::-1], (len(boxes[row]), 1)) for row in sizes])
    stated = np.array([each if isinstance(each, int | float) else np.nan for row in sizes for each in areas[row]])
    slack = 0.01 * limits + (0 if are_shares else 1)
    misfits, has_areas = {}, []
    for order in CONVENTIONS:
        near, far = np.split(as_corners(numbers, order), 2, axis=1)
        misfits[order] = ((near < -slack) | (far < near) | (far > limits + slack)).any(axis=1).mean()
        sides = far - near
        if not are_shares and (abs(sides.prod(axis=1) - stated) <= abs(sides).sum(axis=1)).mean() > 0.9:
            has_areas.append(order)
    # An area that is width times height is COCO's way, which starts from a corner.
    candidates = ["xywh"] if has_areas == ["xywh", "cxcywh"] and not misfits["xywh"] else has_areas or list(CONVENTIONS)
    least = min(misfits[order] for order in candidates)
    # A few boxes may be slips, so an order must be far behind to be ruled out.
    fitting = [order for order in candidates if misfits[order] <= 3 * least + max(0.01, 2.5 / len(numbers))]
    # y before x is TensorFlow's way, which is always in shares of the image.
    fitting = [order for order in fitting if order != "yxyx" or are_shares or "xyxy" not in fitting]
    if len(fitting) == 1 and least <= _MOST_MISFITS:
        return fitting[0]
    offers = (
        f"--format {format_name}:{each} for {CONVENTIONS[each]}"
        for each in (fitting if len(fitting) > 1 else CONVENTIONS)
    )
    raise DataError(
        f"{images.location(rows[0])} has the box {boxes[rows[0]][0].tolist()} in {column!r}, and the data does not "
        f"show what its numbers mean. Pass {', or '.join(offers)}."
    )
