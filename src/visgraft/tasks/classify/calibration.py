"""Temperature scaling: one factor on the scores, which makes the confidence the share of right answers."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Each image's confidence is noted at all of these, so no scores are kept, and leaving an image out is exact.
FACTORS = 2 ** (np.arange(-40, 41) / 10)
# Of the factor's logarithm, before any image is seen. A few right answers then sharpen the scores only a little.
_PRIOR_SPREAD = 0.5
_BINS = 15
_LEAST_PROBABILITY = 1e-6


def confidence_at_each_factor(scores: Tensor) -> Tensor:
    """(images, factors)."""
    behind = scores - scores.amax(dim=1, keepdim=True)
    factors = torch.tensor(FACTORS, dtype=torch.float32).to(scores.device)
    return 1 / (behind[:, None] * factors[:, None]).exp().sum(dim=2)


def fit_factor(confidences: NDArray[np.float32], is_right: NDArray[np.bool_]) -> tuple[int, NDArray[np.float32]]:
    """The index of the likeliest factor, and each image's confidence at the one that all the others choose."""
    likelihoods = np.where(is_right[:, None], confidences, 1 - confidences).clip(min=_LEAST_PROBABILITY)
    losses = -np.log(likelihoods, dtype=np.float64)
    totals = losses.sum(axis=0) + (np.log(FACTORS) / _PRIOR_SPREAD) ** 2 / 2
    return int(totals.argmin()), confidences[np.arange(len(losses)), (totals - losses).argmin(axis=1)]


def calibration_error(confidences: NDArray[np.floating], is_right: NDArray[np.bool_]) -> float:
    """The mean gap between confidence and accuracy, over bins of equal width."""
    if not np.isfinite(confidences).all():
        return np.nan
    bins = (confidences * _BINS).astype(np.intp).clip(max=_BINS - 1)
    gaps = np.bincount(bins, confidences.astype(np.float64) - is_right)
    # Later digits are noise, and would differ with the size of the batches.
    return round(float(np.abs(gaps).sum() / len(bins)), 4)
