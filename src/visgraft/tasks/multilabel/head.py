"""A head for tags: ridge regression, scaled into log odds by what it says of images that it has not seen."""

import torch
import torch.nn.functional as F
from torch import Tensor

from visgraft.core.console import progress
from visgraft.tasks.linear_head import FittedHead
from visgraft.tasks.multilabel.metrics import choose_threshold
from visgraft.tasks.ridge import COLUMNS_AT_ONCE, Ridge

_NEWTON_STEPS = 25
# Log odds for each standard deviation of the scores. Above zero, so that the ranking of a rare tag is kept.
_LEAST_SLOPE = 0.1


def fit_tags(ridge: Ridge, truth: Tensor) -> FittedHead:
    """From 0/1 `truth`. It settles each tag's threshold."""
    commonest = truth.sum(dim=0).argsort(descending=True, stable=True)[:COLUMNS_AT_ONCE]
    penalty = ridge.best_penalty(truth[:, commonest])
    weights, biases, left_out = [], [], []
    thresholds: list[float] = []
    with progress("Fitting the head", truth.shape[1]) as advance:
        for tags in truth.split(COLUMNS_AT_ONCE, dim=1):
            weight, bias = ridge.solve(tags, penalty)
            scores = ridge.left_out(tags, penalty)
            slope, offset = platt_scaling(scores, tags.to(scores))
            weights.append(weight * slope[:, None])
            biases.append(bias * slope + offset)
            left_out.append((scores * slope + offset).float())
            thresholds += map(choose_threshold, tags.T.bool().cpu().numpy(), left_out[-1].sigmoid().T.cpu().numpy())
            advance(tags.shape[1])
    return FittedHead(torch.cat(weights), torch.cat(biases), torch.cat(left_out, dim=1), {"thresholds": thresholds})


def platt_scaling(scores: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """For each column, the slope and offset that turn its scores into log odds, by Newton's method."""
    positives = truth.sum(dim=0)
    # Platt's targets stop short of 0 and 1, so a tag that the scores separate perfectly still gets a finite slope.
    targets = torch.where(truth > 0, (positives + 1) / (positives + 2), 1 / (len(truth) - positives + 2))
    centre, spread = scores.mean(dim=0), scores.std(dim=0, correction=0).clamp(min=1e-6)
    inputs = (scores - centre) / spread

    def loss(slope: Tensor, offset: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(inputs * slope + offset, targets, reduction="none").sum(dim=0)

    slope, offset = torch.full_like(centre, _LEAST_SLOPE), targets.mean(dim=0).logit()
    lowest, stride = loss(slope, offset), torch.ones_like(centre)
    for _ in range(_NEWTON_STEPS):
        probabilities = (inputs * slope + offset).sigmoid()
        errors, curvatures = probabilities - targets, probabilities * (1 - probabilities) + 1e-12
        # About this point, the two parameters do not interact.
        pivot = (curvatures * inputs).sum(dim=0) / curvatures.sum(dim=0)
        turn = (errors * (inputs - pivot)).sum(dim=0) / ((curvatures * (inputs - pivot).square()).sum(dim=0) + 1e-9)
        new_slope = (slope - stride * turn).clamp(min=_LEAST_SLOPE)
        new_offset = offset - stride * errors.sum(dim=0) / curvatures.sum(dim=0) - pivot * (new_slope - slope)
        is_better = (new_loss := loss(new_slope, new_offset)) <= lowest
        slope, offset = torch.where(is_better, new_slope, slope), torch.where(is_better, new_offset, offset)
        lowest, stride = torch.where(is_better, new_loss, lowest), torch.where(is_better, 1.0, stride / 2)
    return slope / spread, offset - slope * centre / spread
