"""Refuses boxes that were evidently written in another convention than their file's."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from visgraft.core.console import log
from visgraft.core.errors import DataError
from visgraft.data.targets.annotation import SHARE_SLACK, Annotation

# A few odd boxes are slips of the hand. This share of them is a mistake in the export.
_SYSTEMATIC_SHARE = 0.25
# Sizes and boxes are rounded apart, and some tools count pixels from 1.
_SLACK = 2
# Images that are checked together, since a NumPy call for each would be a third of the time to open a dataset.
_BATCH = 1024
_CONVENTIONS = (
    "COCO's bbox is x, y, width, height; VOC and TSV give x1, y1, x2, y2; YOLO gives the centre and the size."
)


def require_usable_boxes(annotations: Iterable[Annotation], source: str) -> None:
    """Raise unless there are boxes, in pixels and with their corners in order."""
    images = count = inverted = overhanging = 0
    looks_normalised = True
    remaining = iter(annotations)
    while batch := list(islice(remaining, _BATCH)):
        images += len(batch)
        boxes = np.concatenate([each.boxes for each in batch])
        owners = np.repeat(np.arange(len(batch)), [len(each.boxes) for each in batch])
        is_given = boxes.any(axis=1)
        near, far = boxes[is_given, :2], boxes[is_given, 2:]
        count += len(near)
        looks_normalised &= not any(each.in_shares for each in batch) and far.max(initial=0) <= 2
        inverted += int((far < near).any(axis=1).sum())
        overhanging += int((far > np.array(list(map(_limits, batch)))[owners[is_given]]).any(axis=1).sum())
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


def _limits(annotation: Annotation) -> tuple[float, float]:
    """The x and y that a box may reach."""
    if annotation.in_shares:
        return 1 + SHARE_SLACK, 1 + SHARE_SLACK
    height, width = annotation.size or (np.inf, np.inf)
    return width + _SLACK, height + _SLACK
