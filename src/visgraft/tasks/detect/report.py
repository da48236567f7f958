"""A detector's part of the report: the AP of each class, and the images on which it was most wrong."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.errors import first_few
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.data.images.header import stored_shape
from visgraft.data.targets.annotation import Annotation
from visgraft.data.targets.boxes import upright_annotation
from visgraft.report.draw import draw_boxes
from visgraft.report.markup import Html, bar, join, long_table, note
from visgraft.report.pictures import draw_gallery, try_picture
from visgraft.tasks.detect.metrics import can_be_false
from visgraft.tasks.task import Arrays, Metrics

_MOST_PICTURES = 8
_PICTURE_SIDE = 520
_LEAST_SCORE = 0.5
_LEAST_OVERLAP = 0.5


@dataclass(frozen=True)
class Verdict:
    """`false` has an entry for each detection in an image, and `missed` for each labelled box."""

    false: NDArray[np.bool_]
    missed: NDArray[np.bool_]


def judge(truth: Annotation, boxes: NDArray[Any], labels: NDArray[Any]) -> Verdict:
    """Match detections, likeliest first, as COCO does. Crowds and difficult objects are neither hits nor misses."""
    wanted = truth.boxes
    areas = _area(wanted[:, :2], wanted[:, 2:])
    counted = ~(truth.crowd | truth.difficult)
    free, false = np.ones(len(wanted), bool), np.ones(len(boxes), bool)
    for position, (box, label) in enumerate(zip(boxes, labels, strict=True)):
        shared = _area(np.maximum(wanted[:, :2], box[:2]), np.minimum(wanted[:, 2:], box[2:]))
        union = _area(box[:2], box[2:]) + np.where(truth.crowd, 0, areas - shared)
        overlaps = shared / np.maximum(union, 1e-9)
        fitting = (overlaps >= _LEAST_OVERLAP) & (truth.box_labels == label) & (free | truth.crowd)
        if fitting.any():
            false[position] = free[np.argmax(fitting * (overlaps + counted))] = False
    return Verdict(false, free & counted)


def detector_sections(metrics: Metrics, predictions: Arrays, val: Dataset) -> dict[str, Html]:
    """`predictions` are in the order of their images."""
    figures = [metrics["per_class"].get(name, {"ap": np.nan, "boxes": 0}) for name in val.classes]
    order = np.argsort([each["ap"] for each in figures], kind="stable")
    rows = [(val.classes[index], f"{figures[index]['boxes']:,}", bar(figures[index]["ap"])) for index in order]
    caption = note("Weakest first. AP is COCO's, averaged over overlaps from 0.5 to 0.95.")
    return {
        "Classes": join([caption, long_table(["Class", "Boxes", "AP"], rows)]),
        "Mistakes": _mistakes(predictions, val),
    }


def _mistakes(predictions: Arrays, val: Dataset) -> Html:
    sure = predictions["confidences"] >= _LEAST_SCORE
    starts = np.searchsorted(predictions["image_indices"][sure], np.arange(1, len(val)))
    columns = (np.split(predictions[name][sure], starts) for name in ("boxes", "box_labels", "confidences"))
    found = list(zip(*columns, strict=True))

    wrong = []
    for index, (boxes, labels, scores) in enumerate(found):
        truth = _upright_truth(val, index)
        verdict = judge(truth, boxes, labels)
        is_false = verdict.false & np.array([can_be_false(truth, label, val.classes) for label in labels], bool)
        false, missed = labels[is_false], truth.box_labels[verdict.missed]
        if len(false) or len(missed):
            facts = [("false", _tally(false, val.classes)), ("missed", _tally(missed, val.classes))]
            wrong.append(((scores[is_false].max(initial=0), len(missed)), index, facts))
    pictures = [
        try_picture(partial(_side_by_side, val, index, *found[index]), val.key(index), facts)
        for _, index, facts in nlargest(_MOST_PICTURES, wrong, key=lambda each: each[0])
    ]
    caption = (
        f"{len(wrong):,} of {len(val):,} images have a false or a missed box, at a score of {_LEAST_SCORE} and an "
        f"overlap of {_LEAST_OVERLAP}."
    )
    if pictures:
        caption += " Labels are on the left and detections on the right, the most confident false ones first."
    return join([note(caption), draw_gallery(pictures, wide=True)])


def _area(near: NDArray[Any], far: NDArray[Any]) -> NDArray[Any]:
    return (far - near).clip(min=0).prod(axis=-1)


def _upright_truth(dataset: Dataset, index: int) -> Annotation:
    """Only the image's header is read. If that fails, the boxes are taken as stated."""
    try:
        shape = stored_shape(dataset.encoded(index), dataset.location(index), dataset.pixel_rules)
        return upright_annotation(dataset, index, *shape)
    except Exception:  # Images in memory have no header, and a file lost since validation must not cost the run.
        return dataset.annotation(index)


def _tally(labels: NDArray[Any], classes: list[str]) -> str:
    counts = Counter(labels.tolist()).most_common()
    return first_few(f"{count} \N{MULTIPLICATION SIGN} {classes[label]}" for label, count in counts) or "none"


def _side_by_side(
    dataset: Dataset, index: int, boxes: NDArray[Any], labels: NDArray[Any], scores: NDArray[Any]
) -> Pixels:
    sample = dataset[index]
    assert sample.boxes is not None and sample.box_labels is not None
    # Shrunk first, so that lines and names stay legible.
    image = Image.fromarray(sample.image)
    scale = _PICTURE_SIDE / max(image.size)
    pixels = np.asarray(image.resize((max(round(image.width * scale), 1), max(round(image.height * scale), 1))))
    labelled = draw_boxes(pixels, sample.boxes * scale, [dataset.classes[label] for label in sample.box_labels])
    detected = draw_boxes(pixels, boxes * scale, [dataset.classes[label] for label in labels], scores)
    gap = np.full((len(pixels), 6, 3), 255, np.uint8)
    return np.hstack([np.asarray(labelled), gap, np.asarray(detected)])
