"""A detector's part of the report: the AP of each class, and the images on which it was most wrong."""

from collections import Counter
from functools import partial
from heapq import nlargest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from visgraft.core.errors import first_few
from visgraft.core.sample import Pixels
from visgraft.data.dataset import Dataset
from visgraft.report.draw import draw_boxes
from visgraft.report.markup import Html, bar, join, long_table, note
from visgraft.report.pictures import draw_gallery, try_picture
from visgraft.tasks.detect.verdicts import LEAST_OVERLAP, judged
from visgraft.tasks.figures import Arrays, Metrics

_MOST_PICTURES = 8
_PICTURE_SIDE = 520


def detector_sections(metrics: Metrics, predictions: Arrays, val: Dataset, threshold: float) -> dict[str, Html]:
    """`predictions` are in the order of their images."""
    figures = [metrics["per_class"].get(name, {"ap": np.nan, "boxes": 0}) for name in val.classes]
    order = np.argsort([each["ap"] for each in figures], kind="stable")
    rows = [(val.classes[index], f"{figures[index]['boxes']:,}", bar(figures[index]["ap"])) for index in order]
    caption = note("Weakest first. AP is COCO's, averaged over overlaps from 0.5 to 0.95.")
    return {
        "Classes": join([caption, long_table(["Class", "Boxes", "AP"], rows)]),
        "Mistakes": _mistakes(predictions, val, threshold),
    }


def _mistakes(predictions: Arrays, val: Dataset, threshold: float) -> Html:
    wrong, found = [], []
    for index, (columns, truth, verdict) in enumerate(judged(predictions, val, threshold)):
        found.append(columns)
        (_, labels, scores), is_false = columns, verdict.false
        false, missed = labels[is_false], truth.box_labels[verdict.missed]
        if len(false) or len(missed):
            facts = [("false", _tally(false, val.classes)), ("missed", _tally(missed, val.classes))]
            wrong.append(((scores[is_false].max(initial=0), len(missed)), index, facts))
    pictures = [
        try_picture(partial(_side_by_side, val, index, *found[index]), val.key(index), facts)
        for _, index, facts in nlargest(_MOST_PICTURES, wrong, key=lambda each: each[0])
    ]
    caption = (
        f"{len(wrong):,} of {len(val):,} images have a false or a missed box, at a score of {threshold} and an "
        f"overlap of {LEAST_OVERLAP}."
    )
    if pictures:
        caption += " Labels are on the left and detections on the right, the most confident false ones first."
    return join([note(caption), draw_gallery(pictures, "wide")])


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
