"""COCO's average precision, by pycocotools."""

import io
from collections.abc import Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import ModelError
from visgraft.core.extras import require_extra
from visgraft.data.targets.annotation import Annotation

# Only this many of an image's boxes are scored.
MOST_COCO_DETECTIONS = 100
MOST_LVIS_DETECTIONS = 300

# Where each figure lies among COCO's ten overlap thresholds, 0.5 to 0.95.
_THRESHOLDS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}


def require_detect_extra() -> None:
    """Raise now, and not at the first validation."""
    require_extra("detect", "detection", "pycocotools", "scipy", error=ModelError)


def most_detections(truths: Sequence[Annotation]) -> int:
    return MOST_LVIS_DETECTIONS if any(truth.verified for truth in truths) else MOST_COCO_DETECTIONS


def can_be_false(truth: Annotation, label: int, classes: Sequence[str]) -> bool:
    """Whether a detection that matches no box is wrong. In LVIS, only if the image was searched for its class."""
    if truth.verified is None:
        return True
    is_verified = classes[label] in truth.verified.absent or label in truth.box_labels
    return is_verified and classes[label] not in truth.verified.incomplete


def average_precision(
    truths: Sequence[Annotation], found: Mapping[str, NDArray[Any]], classes: Sequence[str]
) -> dict[str, Any]:
    """`ap`, `ap50`, `ap75`, the `count` of images, and `per_class` for the classes that have a box to find.

    `found` has a row for each detection: `image_indices` into `truths`, `boxes`, `box_labels` and `confidences`.
    Crowds and difficult objects are neither hits nor misses.
    """
    from pycocotools.cocoeval import COCOeval

    wanted = [row for image, truth in enumerate(truths) for row in _truth_rows(image, truth)]
    columns = (found[name].tolist() for name in ("image_indices", "box_labels", "boxes", "confidences"))
    offered = (_row(image, label, box, score=score) for image, label, box, score in zip(*columns, strict=True))
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_index(wanted, len(truths), len(classes)), _index(offered, len(truths), len(classes)), "bbox")
        # Only the figures for objects of all sizes are reported, which saves three quarters of the time.
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = (
            [[0, np.inf]],
            ["all"],
            [most_detections(truths)],
        )
        scorer.evaluate()
        for cell in filter(None, scorer.evalImgs):
            if not can_be_false(truths[cell["image_id"]], cell["category_id"], classes):
                cell["dtIgnore"] |= cell["dtMatches"] == 0
        scorer.accumulate()
    # By threshold and class; -1 for a class with nothing to find.
    precision = scorer.eval["precision"][..., 0, 0].mean(axis=1)
    present = np.flatnonzero(precision[0] >= 0).tolist()
    counts = np.bincount([row["category_id"] for row in wanted if not row["iscrowd"] and row["area"] >= 0], minlength=1)
    per_class = {classes[label]: _figures(precision[:, label]) | {"boxes": int(counts[label])} for label in present}
    return _figures(precision[:, present]) | {"count": len(truths), "per_class": per_class}


def _figures(precision: NDArray[np.float64]) -> dict[str, Any]:
    return {name: float(precision[rows].mean()) if precision.size else 0.0 for name, rows in _THRESHOLDS.items()}


def _truth_rows(image: int, truth: Annotation) -> Iterable[dict[str, Any]]:
    """The boxes as written, unclipped, so that the score is the one that others get on the same file."""
    for position, box in enumerate(truth.boxes.tolist()):
        row = _row(image, int(truth.box_labels[position]), box, iscrowd=int(truth.crowd[position]))
        # pycocotools overwrites its own `ignore` flag, but it does ignore an area outside the range.
        yield row | {"area": -1 if truth.difficult[position] else truth.areas[position]}


def _row(image: int, label: int, box: Sequence[float], **more: float) -> dict[str, Any]:
    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    return {"image_id": image, "category_id": label, "bbox": [left, top, width, height], "area": width * height, **more}


def _index(rows: Iterable[dict[str, Any]], image_count: int, class_count: int) -> Any:
    """Made directly, because `loadRes` raises when there are no detections."""
    from pycocotools.coco import COCO

    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(image_count)],
        "categories": [{"id": label} for label in range(class_count)],
        # pycocotools takes a match with id 0 for no match.
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    index.createIndex()
    return index
