"""Intersection over union, counted over all labelled pixels of a dataset."""

from collections.abc import Sequence
from heapq import nsmallest

import numpy as np
from numpy.typing import NDArray

from visgraft.core.errors import first_few
from visgraft.tasks.figures import Evaluation, Part

_WORST_IMAGES = 8


def summarised(parts: Sequence[Part], classes: Sequence[str]) -> Evaluation:
    """Each part is one image. The predictions are its `counts` and `overlaps`, and small maps of the `worst`."""
    images = [arrays for _, arrays in sorted(parts, key=lambda part: part[0][0])]
    counts = np.concatenate([each["counts"] for each in images])
    right, wanted, given = total = counts.sum(axis=0)
    shown, overlaps = np.flatnonzero(wanted).tolist(), _overlaps(total)
    per_class = {
        classes[at]: {
            "iou": float(overlaps[at]), "precision": float(right[at] / max(given[at], 1)),
            "recall": float(right[at] / wanted[at]), "pixels": int(wanted[at]),
        }
        for at in shown
    }  # fmt: skip
    metrics = {
        "miou": float(overlaps[shown].mean()) if shown else 0.0,
        "pixel_accuracy": float(right.sum() / max(wanted.sum(), 1)),
        "count": len(images),
        "per_class": per_class,
    }
    absent = [repr(name) for name in classes if name not in per_class]
    notes = [f"no pixel of these images is labelled {first_few(absent)}, which miou leaves out."] if absent else []

    own = [mean_overlap(each) if each[1].any() else 1.0 for each in counts]
    worst = nsmallest(_WORST_IMAGES, (at for at, value in enumerate(own) if value < 1), key=own.__getitem__)
    maps = {f"map_{rank}": images[at]["map"] for rank, at in enumerate(worst)}
    predictions = {"worst": np.array(worst, np.int64), "overlaps": np.array(own), "counts": counts, **maps}
    return Evaluation(metrics, float(np.mean([each["loss"] for each in images], dtype=np.float64)), predictions, notes)


def mean_overlap(counts: NDArray[np.int64]) -> float:
    """Over the classes that are labelled. `counts` has the pixels of each that are right, labelled and given."""
    return float(_overlaps(counts)[counts[1] > 0].mean()) if counts[1].any() else np.nan


def _overlaps(counts: NDArray[np.int64]) -> NDArray[np.float64]:
    right, wanted, given = counts
    return right / np.maximum(wanted + given - right, 1)
