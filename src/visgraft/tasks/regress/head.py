"""A head for values: ridge regression, on the values or on their logarithm, and with or without the outliers."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visgraft.data.targets.outliers import far_out, set_apart
from visgraft.models.output_scale import OutputScale
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.ridge import PENALTIES, Ridge

# Shares of a column. A logarithm predicts only positive values, so negative ones must be rare enough to be slips.
_MOST_NEGATIVE, _FEWEST_POSITIVE = 0.02, 0.5
# One round leaves a single outlier out exactly. Several pull at each other, less with each round.
_ROUNDS = 3


def floors_of(values: Tensor) -> Tensor:
    """What stands for a value that has no logarithm, in each column: half its least positive value."""
    return torch.where(values > 0, values, torch.inf).amin(dim=0) / 2


def floored(values: Tensor, log: Tensor, floors: Tensor) -> Tensor:
    return torch.where(log & (values <= 0), floors, values)


def plain_scale(values: Tensor) -> OutputScale:
    """The scale for a head that is not fitted."""
    left_out = torch.as_tensor(set_apart(values.numpy()))
    return _scale_for(values, torch.zeros(values.shape[1], dtype=torch.bool), left_out)


def as_settled(scale: OutputScale) -> dict[str, Any]:
    return {name: list(values) for name, values in asdict(scale).items()}


def fit_values(ridge: Ridge, values: Tensor) -> FittedHead:
    """It settles the scale of its outputs.

    Each target takes the penalty, the logarithm or not, and its outliers or not, by the absolute error on samples
    left out. That error covers the outliers too, so those that the images explain stay in the fit.
    """
    medians, floors = values.median(dim=0).values, floors_of(values)
    least, penalties = torch.full_like(medians, torch.inf), torch.full_like(medians, PENALTIES[0])
    best_log, best_left_out = torch.zeros_like(medians, dtype=torch.bool), torch.zeros_like(values, dtype=torch.bool)
    best_targets, best_predicted = torch.zeros_like(values), torch.zeros_like(values)
    for log, left_out in _readings(values):
        usable = floored(values, log, floors)
        scale = _scale_for(usable, log, left_out)
        start = scale.standardise(usable).masked_fill(left_out, 0)
        for penalty in PENALTIES:
            targets, predicted = start, ridge.left_out(start, penalty).double()
            for _ in range(_ROUNDS if left_out.any() else 0):
                # A sample whose target is what the others predict for it has no say in the fit.
                targets = torch.where(left_out, predicted, start)
                predicted = ridge.left_out(targets, penalty).double()
            errors = _error_over_median(scale.restore(predicted), values, medians)
            wins = errors < least
            least[wins], penalties[wins], best_log[wins] = errors[wins], penalty, log[wins]
            best_left_out[:, wins], best_targets[:, wins] = left_out[:, wins], targets[:, wins]
            best_predicted[:, wins] = predicted[:, wins]
    scale = _scale_for(floored(values, best_log, floors), best_log, best_left_out)
    return FittedHead(*ridge.solve(best_targets, penalties), best_predicted.float(), as_settled(scale))


def _readings(values: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Which columns to take the logarithm of, and which values to leave out. The plainest is first, to win a tie."""
    may_take_log = (values < 0).sum(dim=0) <= max(1, _MOST_NEGATIVE * len(values))
    may_take_log &= (values > 0).sum(dim=0) > _FEWEST_POSITIVE * len(values)
    for log in (torch.zeros_like(may_take_log), may_take_log):
        seen = torch.where(log, floored(values, log, floors_of(values)).log(), values).cpu().numpy()
        # Among positive values, a 0 or a -1 may be the least of them, or stand for "unknown".
        unknown, apart = (log & (values <= 0)).cpu().numpy(), set_apart(seen)
        choices = (np.zeros(seen.shape, bool), apart, apart | unknown, far_out(seen))
        for left_out in {each.tobytes(): each for each in choices}.values():
            yield log, torch.as_tensor(left_out, device=values.device)


def _scale_for(values: Tensor, log: Tensor, left_out: Tensor) -> OutputScale:
    """The scale under which each column has a mean of 0 and a deviation of 1, but for the values left out."""
    seen = torch.where(log, values.log(), values).masked_fill(left_out, torch.nan)
    centre = seen.nanmean(dim=0)
    spread = (seen - centre).square().nanmean(dim=0).sqrt()
    return OutputScale(*(tuple(column.tolist()) for column in (centre, torch.where(spread > 0, spread, 1.0), log)))


def _error_over_median(predicted: Tensor, values: Tensor, medians: Tensor) -> Tensor:
    """The mean absolute error less the median's, without the part that they share, which 1e30 would round off."""
    nearer = values.clamp(torch.minimum(predicted, medians), torch.maximum(predicted, medians))
    return ((predicted - nearer).abs() - (medians - nearer).abs()).mean(dim=0)
