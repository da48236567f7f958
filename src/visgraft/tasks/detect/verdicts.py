"""Which detections are hits, and the threshold that follows from that."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.data.dataset import Dataset
from visgraft.data.images.header import stored_shape
from visgraft.data.targets.annotation import Annotation
from visgraft.data.targets.boxes import upright_annotation
from visgraft.tasks.detect.metrics import can_be_false
from visgraft.tasks.figures import Arrays

LEAST_OVERLAP = 0.5
_THRESHOLDS = np.arange(5, 96) / 100
_AS_GOOD = 0.005


@dataclass(frozen=True)
class Verdict:
    """`false` and `hit` have an entry for each detection in an image, and `missed` for each labelled box."""

    false: NDArray[np.bool_]
    missed: NDArray[np.bool_]
    hit: NDArray[np.bool_]


def judge(truth: Annotation, boxes: NDArray[Any], labels: NDArray[Any]) -> Verdict:
    """Match detections, likeliest first, as COCO does. Crowds and difficult objects are neither hits nor misses."""
    wanted = truth.boxes
    areas = _area(wanted[:, :2], wanted[:, 2:])
    counted = ~(truth.crowd | truth.difficult)
    free, false, hit = np.ones(len(wanted), bool), np.ones(len(boxes), bool), np.zeros(len(boxes), bool)
    for position, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        shared = _area(np.maximum(wanted[:, :2], box[:2]), np.minimum(wanted[:, 2:], box[2:]))
        union = _area(box[:2], box[2:]) + np.where(truth.crowd, 0, areas - shared)
        overlaps = shared / np.maximum(union, 1e-9)
        fitting = (overlaps >= LEAST_OVERLAP) & (truth.box_labels == label) & (free | truth.crowd)
        if fitting.any():
            match = np.argmax(fitting * (overlaps + counted))
            false[position], hit[position], free[match] = False, counted[match], False
    return Verdict(false, free & counted, hit)


def judged(
    predictions: Arrays, val: Dataset, threshold: float
) -> Iterator[tuple[list[NDArray[Any]], Annotation, Verdict]]:
    """For each image: the boxes, labels and confidences that reach `threshold`, its truth, and their verdict."""
    sure = predictions["confidences"] >= threshold
    starts = np.searchsorted(predictions["image_indices"][sure], np.arange(1, len(val)))
    columns = (np.split(predictions[name][sure], starts) for name in ("boxes", "box_labels", "confidences"))
    for index, (boxes, labels, scores) in enumerate(zip(*columns, strict=True)):
        truth = upright_truth(val, index)
        verdict = judge(truth, boxes, labels)
        is_searched = np.array([can_be_false(truth, label, val.classes) for label in labels], bool)
        yield [boxes, labels, scores], truth, Verdict(verdict.false & is_searched, verdict.missed, verdict.hit)


def best_threshold(predictions: Arrays, val: Dataset) -> float | None:
    """The middle of those with the best F1, over all classes. None if nothing is found at any."""
    hits, false, wanted = np.zeros(len(_THRESHOLDS)), np.zeros(len(_THRESHOLDS)), 0
    for (_, _, scores), _, verdict in judged(predictions, val, _THRESHOLDS[0]):
        is_given = scores >= _THRESHOLDS[:, None]
        hits += is_given[:, verdict.hit].sum(axis=1)
        false += is_given[:, verdict.false].sum(axis=1)
        wanted += verdict.hit.sum() + verdict.missed.sum()
    if not hits.any():
        return None
    f1 = 2 * hits / (hits + false + wanted)
    best = _THRESHOLDS[f1 >= f1.max() - _AS_GOOD]
    return float(best[len(best) // 2])


def _area(near: NDArray[Any], far: NDArray[Any]) -> NDArray[Any]:
    return (far - near).clip(min=0).prod(axis=-1)


def upright_truth(dataset: Dataset, index: int) -> Annotation:
    """Only the image's header is read. If that fails, the boxes are taken as stated."""
    try:
        shape = stored_shape(dataset.encoded(index), dataset.location(index), dataset.pixel_rules)
        return upright_annotation(dataset, index, *shape)
    except Exception:  # Images in memory have no header, and a file lost since validation must not cost the run.
        return dataset.annotation(index)
