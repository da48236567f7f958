"""Values that lie far from the others of their column, as a slip of the hand or a code for "unknown" does."""

import numpy as np
from numpy.typing import NDArray

# Outliers are at most a fifth of a column. Both factors multiply distances from its median.
_USUAL_SHARE = 0.8
_GAP, _FENCE = 5, 4


def set_apart(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Those beyond a gap: five times as far from the median as all the rest. A long tail seldom has such a gap."""
    marked = np.zeros(values.shape, bool)
    # Among a handful of values, gaps are chance.
    if len(values) < 10:
        return marked
    for column, distances in enumerate(_distances(values).T):
        outer = np.sort(distances)[int(_USUAL_SHARE * len(distances)) - 1 :]
        gaps = np.flatnonzero((outer[:-1] > 0) & (outer[1:] > _GAP * outer[:-1]))
        if len(gaps):
            marked[:, column] = distances > outer[gaps[0]]
    return marked


def far_out(values: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Those past a fence, which for a normal distribution is five deviations out. A long tail has many."""
    marked = np.zeros(values.shape, bool)
    for column, distances in enumerate(_distances(values).T):
        # Where most values are the same, such as 0, only the others show how far is usual.
        if distances.any():
            marked[:, column] = distances > _FENCE * np.quantile(distances[distances > 0], _USUAL_SHARE, method="lower")
    return marked


def _distances(values: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.abs(values - np.median(values, axis=0))
