"""Which values look wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from visgraft.models.output_scale import OutputScale
from visgraft.tasks.doubts import Auditor, Doubts
from visgraft.tasks.linear_head import FittedHead

# Of the target's own deviation. Where most values are predicted exactly, the rest must not all score infinity.
_LEAST_USUAL_ERROR = 0.01


def _doubts(head: FittedHead, values: NDArray[np.float64], groups: NDArray[np.int64], names: Sequence[str]) -> Doubts:
    def cells(rows: NDArray[np.float64], digits: int) -> list[str | float]:
        if len(names) == 1:
            return [float(f"{value:.{digits}g}") for value in rows[:, 0]]
        return [";".join(f"{name}={value:.{digits}g}" for name, value in zip(names, row, strict=True)) for row in rows]

    settled: Mapping[str, Any] = head.settled
    scale, predicted = OutputScale(**settled), head.left_out.double()
    errors = (scale.standardise(torch.tensor(values)) - predicted).abs().numpy()
    usual = np.median(errors, axis=0).clip(min=_LEAST_USUAL_ERROR)
    estimates = scale.restore(predicted).numpy()
    # Each head has a scale of its own, so they are compared in the user's units, each target alike.
    loss = np.log(np.median(np.abs(estimates - values), axis=0).clip(min=math.ulp(0))).mean()
    return Doubts(cells(values, 15), cells(estimates, 8), (errors / usual).max(axis=1), float(loss))


AUDITOR = Auditor(_doubts, "The score is the error of the image's worst target, in that target's median errors.")
