"""Refuses boxes that were evidently written in another convention than their file's."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.data.targets.annotation import SHARE_SLACK, AnnotationTable

# A few odd boxes are slips of the hand. This share of them is a mistake in the export.
_SYSTEMATIC_SHARE = 0.25
# Sizes and boxes are rounded apart, and some tools count pixels from 1.
_SLACK = 2
_CONVENTIONS = (
    "COCO's bbox is x, y, width, height; VOC and TSV give x1, y1, x2, y2; YOLO gives the centre and the size."
)


def require_usable_boxes(tables: Iterable[tuple[AnnotationTable, NDArray[np.intp]]], images: int, source: str) -> None:
    """Raise unless there are boxes, in pixels and with their corners in order. Each table comes with those to check."""
    count = inverted = overhanging = 0
    looks_normalised = True
    for table, chosen in tables:
        boxes, sizes = (each[chosen] for each in table.placed_boxes())
        is_given = boxes.any(axis=1)
        near, far = boxes[is_given, :2], boxes[is_given, 2:]
        limits = 1 + SHARE_SLACK if table.in_shares else np.where(sizes > 0, sizes + _SLACK, np.inf)[is_given]
        count += len(near)
        looks_normalised &= not (table.in_shares and len(chosen)) and far.max(initial=0) <= 2
        inverted += int((far < near).any(axis=1).sum())
        overhanging += int((far > np.asarray(limits)).any(axis=1).sum())
    where = f"boxes in {source}"
    if not count:
        raise DataError(f"none of these {images} images of {source} has a box. Annotate more, or use other images.")
    if looks_normalised:
        raise DataError(f"all {where} end before pixel 2, so they look normalised. Multiply them by the image's size.")
    if inverted > _SYSTEMATIC_SHARE * count:
        raise DataError(f"{inverted} of {count} {where} end before they begin. Convert them: {_CONVENTIONS}")
    if overhanging > _SYSTEMATIC_SHARE * count:
        # Some datasets do mark the hidden parts of objects, so this cannot be refused.
        log.warning(
            "%d of %d %s reach past their image. Check the convention: %s", overhanging, count, where, _CONVENTIONS
        )
