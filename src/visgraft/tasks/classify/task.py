"""The task `classify`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from visgraft.tasks.classify.audit import AUDITOR
from visgraft.tasks.classify.objective import Classification
from visgraft.tasks.classify.recipe import ClassifyRecipe
from visgraft.tasks.classify.results import ClassifyPresenter
from visgraft.tasks.figures import Metric
from visgraft.tasks.losses import focal
from visgraft.tasks.task import Task


class _EachClassAlike(Metric):
    def effective_count(self, truth: NDArray[Any]) -> float:
        counts = np.unique(truth, return_counts=True)[1]
        return float(len(counts) ** 2 / (1 / counts).sum()) if len(counts) else 0.0


_ACCURACY = Metric("accuracy")
CLASSIFY = Task(
    "classify",
    (_ACCURACY, _EachClassAlike("balanced_accuracy", tie_breaker=_ACCURACY), _EachClassAlike("f1")),
    ClassifyRecipe(),
    Classification,
    ClassifyPresenter,
    auditor=AUDITOR,
    losses={"focal": focal},
)
