"""95% bounds of a metric, for images that are drawn independently."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# How often each image is in a resample.
Weights = NDArray[np.int64]

_Z = 1.959964
_MOST_RESAMPLES, _FEWEST_RESAMPLES, _MOST_WORK = 200, 30, 100_000_000


def wilson(share: float, count: int) -> list[float]:
    spread = _Z * math.sqrt(share * (1 - share) / count + (_Z / count / 2) ** 2)
    low, high = ((share + _Z**2 / count / 2 + side) / (1 + _Z**2 / count) for side in (-spread, spread))
    return [min(max(low, 0.0), share), max(min(high, 1.0), share)]


def resampled(metric: Callable[[Weights], float], value: float, count: int, work: int, top: float = 1.0) -> list[float]:
    """Around `value`, by the spread of `metric` over bootstrap resamples. One of those visits `work` numbers."""
    rng = np.random.RandomState(0)  # Unlike a Generator, it draws the same in every release of NumPy.
    draws = min(max(_MOST_WORK // max(work, 1), _FEWEST_RESAMPLES), _MOST_RESAMPLES)
    values = [metric(np.bincount(rng.randint(count, size=count), minlength=count)) for _ in range(draws)]
    spread = float(np.std([each for each in values if math.isfinite(each)] or [0.0]))
    # Resamples of a perfect or a useless model all agree, and that proves nothing about the next image.
    if spread < 1e-12 and top == 1:
        return wilson(value, count)
    # Student's quantile to first order, for a spread that was itself estimated.
    spread *= (_Z + 2.4 / max(count - 1, 1)) * math.sqrt(count / max(count - 1, 1))
    return [max(value - spread, 0.0), min(value + spread, top)]
