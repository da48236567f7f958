"""Average precision and F1 of each tag, as scikit-learn defines them, and the choice of thresholds."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.models.spec import ModelSpec
from visgraft.tasks.figures import Metrics
from visgraft.tasks.intervals import Weights

Truth = NDArray[np.bool_]
Probabilities = NDArray[np.floating]

_EVEN_ODDS = 0.5
# Below the first of these, a tag that the model has not learnt would be given to every image.
_CANDIDATES = np.arange(5, 96) / 100


def thresholds_of(spec: ModelSpec) -> NDArray[np.float64]:
    return np.full(len(spec.classes), _EVEN_ODDS) if spec.thresholds is None else np.array(spec.thresholds)


def tag_metrics(
    truth: Truth, probabilities: Probabilities, thresholds: NDArray[np.float64], tags: Sequence[str]
) -> Metrics:
    """`map` and `f1` are the means over `per_class`, which has the tags that at least one image carries."""
    per_class = {}
    for column in np.flatnonzero(truth.any(axis=0)).tolist():
        wanted, scores = truth[:, column], probabilities[:, column]
        given = scores >= thresholds[column]
        images, guesses, hits = (int(np.count_nonzero(each)) for each in (wanted, given, wanted & given))
        per_class[tags[column]] = {
            "ap": average_precision(wanted, scores),
            "precision": hits / max(guesses, 1),
            "recall": hits / images,
            "f1": 2 * hits / (images + guesses),
            "threshold": float(thresholds[column]),
            "images": images,
        }
    means = [sum(row[name] for row in per_class.values()) / max(len(per_class), 1) for name in ("ap", "f1")]
    return {"map": means[0], "f1": means[1], "count": len(truth), "per_class": per_class}


def average_precision(wanted: Truth, scores: Probabilities) -> float:
    """The mean, over the images that carry the tag, of the precision among all that score at least as high."""
    positives = np.sort(scores[wanted])
    return float((_at_least(positives, positives) / _at_least(np.sort(scores), positives)).mean())


def resampled_map(truth: Truth, probabilities: Probabilities) -> Callable[[Weights], float]:
    """`map`, for images that count as often as their weights say."""
    ranked = []
    for column in np.flatnonzero(truth.any(axis=0)).tolist():
        scores, positives = probabilities[:, column], np.flatnonzero(truth[:, column])
        positives = positives[np.argsort(-scores[positives], kind="stable")]
        ranks = (_at_least(np.sort(each), scores[positives]) - 1 for each in (scores[positives], scores))
        ranked.append((np.argsort(-scores, kind="stable"), positives, *ranks))

    def metric(weights: Weights) -> float:
        figures = []
        for order, positives, among_positives, among_all in ranked:
            if (own := weights[positives]).any():
                precision = own.cumsum()[among_positives] / weights[order].cumsum()[among_all].clip(min=1)
                figures.append(precision @ own / own.sum())
        return float(np.mean(figures)) if figures else np.nan

    return metric


def choose_threshold(wanted: Truth, probabilities: Probabilities) -> float:
    """The threshold with the best F1, as far as these images can tell.

    For calibrated probabilities that is half the best F1, which is far steadier than the peak of a curve from a few
    images. So of the thresholds within half a standard error of the peak, it is the nearest to that.
    """
    positives = np.sort(probabilities[wanted])
    guesses = _at_least(np.sort(probabilities), _CANDIDATES)
    f1 = 2 * _at_least(positives, _CANDIDATES) / np.maximum(len(positives) + guesses, 1)
    if not (best := f1.max()):
        return _EVEN_ODDS
    as_good = _CANDIDATES[f1 >= best - np.sqrt(best * (1 - best) / len(positives)) / 2]
    return float(as_good[np.abs(as_good - best / 2).argmin()])


def _at_least(ascending: Probabilities, bounds: Probabilities) -> NDArray[np.intp]:
    return len(ascending) - np.searchsorted(ascending, bounds)
