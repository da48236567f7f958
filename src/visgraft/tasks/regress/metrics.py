"""Errors in the user's units, as scikit-learn defines them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from visgraft.tasks.figures import Metrics


def value_metrics(truth: NDArray[np.float64], predicted: NDArray[np.floating], targets: Sequence[str]) -> Metrics:
    """`mae`, `rmse` and `r2` are the means over `per_target`. One image has no `r2`."""
    errors = predicted - truth
    squared, variances = np.square(errors).mean(axis=0), truth.var(axis=0)
    # Where the truth never varies, there is nothing to explain: a perfect answer scores 1, and any other 0.
    unexplained = np.divide(squared, variances, out=(squared != 0).astype(float), where=np.ptp(truth, axis=0) > 0)
    columns = {"mae": np.abs(errors).mean(axis=0), "rmse": np.sqrt(squared), "r2": 1 - unexplained}
    if len(truth) < 2:
        del columns["r2"]
    per_target = {name: {key: float(each[at]) for key, each in columns.items()} for at, name in enumerate(targets)}
    return {key: float(each.mean()) for key, each in columns.items()} | {"count": len(truth), "per_target": per_target}


def median_errors(truth: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each target's MAE for always naming its median, which is the best that can be done without the image."""
    return np.abs(truth - np.median(truth, axis=0)).mean(axis=0)
