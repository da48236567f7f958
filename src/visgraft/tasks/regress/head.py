"""A head for values: ridge regression, on the values or on their logarithm."""

import torch
from torch import Tensor

from visgraft.models.output_scale import OutputScale
from visgraft.tasks.ridge import PENALTIES, Ridge


def scale_for(values: Tensor, log: Tensor) -> OutputScale:
    """The scale under which each column of `values` has a mean of 0 and a deviation of 1."""
    seen = torch.where(log, values.log(), values)
    spread = seen.std(dim=0, correction=0)
    columns = (seen.mean(dim=0), torch.where(spread > 0, spread, 1.0), log)
    return OutputScale(*(tuple(column.tolist()) for column in columns))


def fit_values(features: Tensor, values: Tensor) -> tuple[Tensor, Tensor, OutputScale]:
    """The weight, the bias and the scale of their outputs.

    Each target takes the penalty, and the logarithm or not, with the least absolute error on samples left out.
    """
    ridge, may_take_log = Ridge(features), (values > 0).all(dim=0)
    errors = []
    for log in (torch.zeros_like(may_take_log), may_take_log):
        scale = scale_for(values, log)
        targets = scale.standardise(values)
        errors += [
            (scale.restore(ridge.left_out(targets, each).double()) - values).abs().mean(dim=0) for each in PENALTIES
        ]
    best = torch.stack(errors).argmin(dim=0)
    scale = scale_for(values, may_take_log & (best >= len(PENALTIES)))
    penalties = features.new_tensor(PENALTIES)[best % len(PENALTIES)]
    return *ridge.solve(scale.standardise(values), penalties), scale
