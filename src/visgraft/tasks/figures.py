"""How a model did, and by what two are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
# What `Objective.score` gave for some samples, with their indices in the dataset.
Part = tuple[NDArray[np.intp], Arrays]
# As in summary.json: numbers, and tables such as `per_class`.
Metrics = dict[str, Any]

# It is finite, since differences of merits are taken.
_WORST = -1e30


@dataclass(frozen=True)
class Metric:
    """Among heads that it cannot tell apart, its `tie_breaker` chooses."""

    name: str
    higher_is_better: bool = True
    tie_breaker: "Metric | None" = None

    def effective_count(self, truth: NDArray[Any]) -> float:
        """The number of images whose plain mean is as steady as this metric is on those with that `truth`."""
        return len(truth)

    def merit(self, metrics: Metrics) -> float:
        """What two models are compared by. The higher one is better, and 0.01 is a point, or 1% less of an error."""
        value = metrics.get(self.name, math.nan)
        if math.isnan(value):  # A user's metric may have none on a few images.
            return _WORST
        return value if self.higher_is_better else -math.log(max(value, math.ulp(0)))


@dataclass(frozen=True)
class Evaluation:
    """How a model did on a dataset. Each `summarise` says which arrays `predictions` holds."""

    metrics: Metrics
    loss: float
    predictions: Arrays
    notes: Sequence[str] = ()

    @property
    def figures(self) -> Metrics:
        """All that a model may be chosen by."""
        return {"loss": self.loss, **self.metrics}
