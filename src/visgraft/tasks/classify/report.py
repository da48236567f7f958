"""A classifier's part of the report: its confusion, each class's figures, and its most confident mistakes."""

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import first_few
from visgraft.data.dataset import Dataset
from visgraft.report.markup import Html, bar, join, long_table, note, share
from visgraft.report.pictures import MOST_THUMBNAILS
from visgraft.tasks.classify.confusion import Labels, draw_confusion
from visgraft.tasks.evaluate import truth_rows
from visgraft.tasks.figures import Arrays, Metrics
from visgraft.tasks.presenter import Show


def classifier_sections(metrics: Metrics, predictions: Arrays, val: Dataset, known: int, show: Show) -> dict[str, Html]:
    """The model has the first `known` classes."""
    labels, predicted = truth_rows(val), predictions["predicted"]
    return {
        "Confusion": draw_confusion(val.classes, labels, predicted),
        "Classes": _per_class(metrics, val.classes[:known]),
        "Mistakes": _mistakes(val, predicted, predictions["confidences"], labels < known, show),
    }


def _per_class(metrics: Metrics, classes: list[str]) -> Html:
    rows = [
        (name, f"{row['images']:,}", share(row["precision"]), share(row["recall"]), bar(row["f1"]))
        for name, row in sorted(metrics["per_class"].items(), key=lambda item: item[1]["f1"])
    ]
    caption = "Weakest first. Balanced accuracy is the mean of the recalls."
    if absent := [name for name in classes if name not in metrics["per_class"]]:
        caption += f" No validation image has {first_few(absent, 20)}, which the means leave out."
    return join([note(caption), long_table(["Class", "Images", "Precision", "Recall", "F1"], rows)])


def _mistakes(
    val: Dataset, predicted: Labels, confidences: NDArray[np.float32], is_known: NDArray[np.bool_], show: Show
) -> Html:
    labels = truth_rows(val)
    wrong = np.flatnonzero((predicted != labels) & is_known)
    if not len(wrong):
        return note("Every validation image was classified as it is labelled.")
    chosen = []
    for index in wrong[np.argsort(-confidences[wrong], kind="stable")[:MOST_THUMBNAILS]].tolist():
        guess, label = val.classes[predicted[index]], val.classes[labels[index]]
        chosen.append((index, [("labelled", label), ("taken for", guess), ("confidence", f"{confidences[index]:.3f}")]))
    caption = (
        f"Wrong on {len(wrong):,} of {is_known.sum():,}. The most confident mistakes come first: "
        "look here for wrong labels."
    )
    return join([note(caption), show(chosen)])
