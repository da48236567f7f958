"""COCO's average precision, by pycocotools."""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.core.console import progress
from visgraft.data.targets.annotation import Annotation
from visgraft.tasks.figures import Arrays
from visgraft.tasks.intervals import Weights

Row = dict[str, Any]

# Only this many of an image's boxes are scored.
MOST_COCO_DETECTIONS = 100
MOST_LVIS_DETECTIONS = 300

# Where each figure lies among COCO's ten overlap thresholds, 0.5 to 0.95.
_THRESHOLDS = {"ap": slice(None), "ap50": slice(0, 1), "ap75": slice(5, 6)}
_RECALLS = np.linspace(0, 1, 101)
_OTHER_IMAGES = -1
_HIT, _IGNORED = 1, -1


def most_detections(truths: Sequence[Annotation]) -> int:
    return MOST_LVIS_DETECTIONS if any(truth.verified for truth in truths) else MOST_COCO_DETECTIONS


def can_be_false(truth: Annotation, label: int, classes: Sequence[str]) -> bool:
    """Whether a detection that matches no box is wrong. In LVIS, only if the image was searched for its class."""
    if truth.verified is None:
        return True
    is_verified = classes[label] in truth.verified.absent or label in truth.box_labels
    return is_verified and classes[label] not in truth.verified.incomplete


def average_precision(truths: Sequence[Annotation], found: Arrays, classes: Sequence[str]) -> dict[str, Any]:
    """`ap`, `ap50`, `ap75`, the `count` of images, and `per_class` for the classes that have a box to find.

    `found` has a row for each detection: `image_indices` into `truths`, `boxes`, `box_labels` and `confidences`.
    Crowds and difficult objects are neither hits nor misses. `found` gets what `resampled_ap` needs: the `matches` of
    each detection at each threshold, and the image and class of each box that is `wanted`.
    """
    most = most_detections(truths)
    # By threshold, recall and class; -1 for a class with nothing to find.
    curves = np.full((10, 101, len(classes)), -1.0)
    wanted = _by_class(np.concatenate([np.zeros(0, np.int64), *(truth.box_labels for truth in truths)]))
    owners = np.repeat(np.arange(len(truths)), [len(truth.box_labels) for truth in truths])
    offered, counts, counted = _by_class(found["box_labels"]), {}, []
    matches = np.full((len(found["box_labels"]), 10), _IGNORED, np.int8)
    with progress("Scoring boxes", len(owners) + sum(len(offered.get(label, ())) for label in wanted)) as advance:
        for label, positions in wanted.items():
            images = np.unique(owners[positions]).tolist()
            rows = [row for image in images for row in _truth_rows(image, truths[image], label)]
            counted += (own := [(row["image_id"], label) for row in rows if not row["iscrowd"] and row["area"] >= 0])
            counts[label] = len(own)
            chosen = offered.get(label, positions[:0])
            guesses = _guess_rows(found, chosen, most)
            is_searched = partial(can_be_false, label=label, classes=classes)
            curves[..., label] = _curves(rows, guesses, truths, is_searched, matches)
            advance(len(positions) + len(chosen))
    found |= {"matches": matches, "wanted": np.array(counted, np.int64).reshape(-1, 2)}
    precision = curves.mean(axis=1)
    present = np.flatnonzero(precision[0] >= 0).tolist()
    per_class = {classes[label]: _figures(precision[:, label]) | {"boxes": counts[label]} for label in present}
    return _figures(precision[:, present]) | {"count": len(truths), "per_class": per_class}


def resampled_ap(found: Arrays) -> Callable[[Weights], float]:
    """`ap`, for images that count as often as their weights say."""
    offered, ranked = _by_class(found["box_labels"]), []
    for label, boxes in _by_class(found["wanted"][:, 1]).items():
        chosen = offered.get(label, boxes[:0])
        chosen = chosen[np.lexsort((found["image_indices"][chosen], -found["confidences"][chosen]))]
        matches = found["matches"][chosen].T
        ranked.append((found["wanted"][boxes, 0], found["image_indices"][chosen], matches == _HIT, matches != _IGNORED))

    def metric(weights: Weights) -> float:
        figures = []
        for owners, images, is_hit, is_scored in ranked:
            if wanted := weights[owners].sum():
                hits, guesses = ((each * weights[images]).cumsum(axis=1) for each in (is_hit, is_scored))
                best = np.maximum.accumulate((hits / guesses.clip(min=1))[:, ::-1], axis=1)[:, ::-1]
                pairs = zip(hits / wanted, best, strict=True)
                figures += [np.append(each, 0)[recalls.searchsorted(_RECALLS)].mean() for recalls, each in pairs]
        return float(np.mean(figures)) if figures else np.nan

    return metric


def _by_class(labels: NDArray[np.int64]) -> dict[int, NDArray[np.intp]]:
    """The positions of each label that occurs, in order."""
    order = labels.argsort(kind="stable")
    present, starts = np.unique(labels[order], return_index=True)
    return dict(zip(present.tolist(), np.split(order, starts)[1:], strict=True))


def _curves(
    wanted: list[Row],
    guesses: Iterable[Row],
    truths: Sequence[Annotation],
    is_searched: Callable[[Annotation], bool],
    matches: NDArray[np.int8],
) -> NDArray[np.float64]:
    """One class's precision by threshold and recall. It fills in the rows of its guesses in `matches`.

    pycocotools visits every pair of an image and a class. So it gets one class at a time, and all images that have no
    box of that class, whose detections can only be false, as one.
    """
    from pycocotools.cocoeval import COCOeval

    images = {row["image_id"] for row in wanted}
    offered = [
        row if row["image_id"] in images else row | {"image_id": _OTHER_IMAGES}
        for row in guesses
        if row["image_id"] in images or is_searched(truths[row["image_id"]])
    ]
    with redirect_stdout(io.StringIO()):
        scorer = COCOeval(_index(wanted, {*images, _OTHER_IMAGES}), _index(offered, {*images, _OTHER_IMAGES}), "bbox")
        # Only the figures for objects of all sizes are reported, which saves three quarters of the time.
        scorer.params.areaRng, scorer.params.areaRngLbl, scorer.params.maxDets = [[0, np.inf]], ["all"], [len(offered)]
        scorer.evaluate()
        for cell in filter(None, scorer.evalImgs):
            if cell["image_id"] in images and not is_searched(truths[cell["image_id"]]):
                cell["dtIgnore"] |= cell["dtMatches"] == 0
            positions = [offered[number - 1]["position"] for number in cell["dtIds"]]
            matches[positions] = np.where(cell["dtIgnore"], _IGNORED, cell["dtMatches"] > 0).T
        scorer.accumulate()
    return scorer.eval["precision"][..., 0, 0, 0]


def _figures(precision: NDArray[np.float64]) -> dict[str, Any]:
    return {name: float(precision[rows].mean()) if precision.size else 0.0 for name, rows in _THRESHOLDS.items()}


def _truth_rows(image: int, truth: Annotation, label: int) -> Iterator[Row]:
    """The boxes as written, unclipped, so that the score is the one that others get on the same file."""
    for position in np.flatnonzero(truth.box_labels == label).tolist():
        row = _row(image, truth.boxes[position].tolist(), iscrowd=int(truth.crowd[position]))
        # pycocotools overwrites its own `ignore` flag, but it does ignore an area outside the range.
        yield row | {"area": -1 if truth.difficult[position] else truth.areas[position]}


def _guess_rows(found: Mapping[str, NDArray[Any]], chosen: NDArray[np.intp], most: int) -> Iterator[Row]:
    """Each image's `most` likeliest. Their scores are ranks, so that ties still go by image once images are merged."""
    images, boxes, confidences = (found[name][chosen] for name in ("image_indices", "boxes", "confidences"))
    order, taken = np.lexsort((images, -confidences)), Counter[int]()
    in_order = (each[order].tolist() for each in (images, boxes, chosen))
    for rank, (image, box, position) in enumerate(zip(*in_order, strict=True)):
        taken[image] += 1
        if taken[image] <= most:
            yield _row(image, box, score=-rank, position=position)


def _row(image: int, box: Sequence[float], **more: float) -> Row:
    left, top, width, height = box[0], box[1], box[2] - box[0], box[3] - box[1]
    return {"image_id": image, "category_id": 0, "bbox": [left, top, width, height], "area": width * height, **more}


def _index(rows: Iterable[Row], images: Iterable[int]) -> Any:
    """Made directly, because `loadRes` raises when there are no detections."""
    from pycocotools.coco import COCO

    index = COCO()
    index.dataset = {
        "images": [{"id": image} for image in images],
        "categories": [{"id": 0}],
        # pycocotools takes a match with id 0 for no match.
        "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
    }
    index.createIndex()
    return index
