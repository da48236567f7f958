"""A classifier's part of the report: its confusion, each class's figures, and its most confident mistakes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.data.dataset import Dataset
from visgraft.report.markup import Html, bar, join, long_table, note, share
from visgraft.report.pictures import MOST_THUMBNAILS, draw_gallery, thumbnail
from visgraft.tasks.classify.confusion import Labels, draw_confusion


def classifier_sections(predicted: Labels, confidences: NDArray[np.float32], val: Dataset) -> dict[str, Html]:
    assert val.labels is not None
    return {
        "Confusion": draw_confusion(val.classes, val.labels, predicted),
        "Classes": _per_class(val.classes, val.labels, predicted),
        "Mistakes": _mistakes(val, val.labels, predicted, confidences),
    }


def _per_class(classes: Sequence[str], labels: Labels, predicted: Labels) -> Html:
    right = labels[labels == predicted]
    hits, images, guesses = (np.bincount(each, minlength=len(classes)) for each in (right, labels, predicted))
    with np.errstate(invalid="ignore"):
        precision, recall = hits / guesses, hits / images
        f1 = np.where(images > 0, 2 * hits / (images + guesses), np.nan)
    rows = [
        (classes[index], f"{images[index]:,}", share(precision[index]), share(recall[index]), bar(f1[index]))
        for index in np.argsort(f1, kind="stable")
    ]
    means = f"recall is {np.nanmean(recall):.3f} and F1 {np.nanmean(f1):.3f}"
    caption = note(f"Weakest first. Averaged over the classes that have validation images, {means}.")
    return join([caption, long_table(["Class", "Images", "Precision", "Recall", "F1"], rows)])


def _mistakes(val: Dataset, labels: Labels, predicted: Labels, confidences: NDArray[np.float32]) -> Html:
    wrong = np.flatnonzero(predicted != labels)
    if not len(wrong):
        return note("Every validation image was classified as it is labelled.")
    pictures = []
    for index in wrong[np.argsort(-confidences[wrong], kind="stable")[:MOST_THUMBNAILS]].tolist():
        guess, label = val.classes[predicted[index]], val.classes[labels[index]]
        facts = [("labelled", label), ("taken for", guess), ("confidence", f"{confidences[index]:.3f}")]
        pictures.append(thumbnail(val, index, facts))
    caption = (
        f"Wrong on {len(wrong):,} of {len(labels):,}. The most confident mistakes come first: "
        "look here for wrong labels."
    )
    return join([note(caption), draw_gallery(pictures)])
