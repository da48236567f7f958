"""A classifier's figures, as scikit-learn defines them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.tasks.classify.calibration import calibration_error
from visgraft.tasks.classify.confusion import Labels
from visgraft.tasks.figures import Metrics


def class_metrics(labels: Labels, predicted: Labels, confidences: NDArray[np.float32], names: Sequence[str]) -> Metrics:
    """`balanced_accuracy` and `f1` are the means over `per_class`, which has the classes that some image has."""
    is_right = labels == predicted
    hits, images, guesses = (np.bincount(each, minlength=len(names)) for each in (labels[is_right], labels, predicted))
    shown = np.flatnonzero(images)
    hits, images, guesses = hits[shown], images[shown], guesses[shown]
    recall, f1 = hits / images, 2 * hits / (images + guesses)
    columns = {"precision": hits / guesses.clip(min=1), "recall": recall, "f1": f1, "images": images}
    rows = zip(shown.tolist(), *(each.tolist() for each in columns.values()), strict=True)
    return {
        "accuracy": int(hits.sum()) / len(labels),
        "balanced_accuracy": float(recall.mean()),
        "f1": float(f1.mean()),
        "ece": calibration_error(confidences, is_right),
        "count": len(labels),
        "per_class": {names[at]: dict(zip(columns, row, strict=True)) for at, *row in rows},
    }
