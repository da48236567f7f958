"""Ridge regression, with what it would say of each training sample had it not seen it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Times the squared weights, for features of unit length on average. From the strongest, which wins a tie.
PENALTIES = tuple(10 ** (exponent / 4) for exponent in range(12, -13, -1))
# Up to this many multiplications, float64 costs nothing that anyone would notice.
_SMALL_PROBLEM = 1e10
# Columns of targets are worked on this many at a time, which bounds the memory. As many choose the penalty.
COLUMNS_AT_ONCE = 256


class Ridge:
    """One eigendecomposition of (samples, features) serves every target and penalty. The intercept is not penalised.

    Samples with the same number in `groups` are left out together.
    """

    def __init__(self, features: Tensor, groups: NDArray[np.int64] | None = None, has_intercept: bool = True) -> None:
        is_small = features.numel() * min(features.shape) <= _SMALL_PROBLEM
        features = features.double() if is_small else features.float()
        self.has_intercept = has_intercept
        self._centre = features.mean(dim=0) * has_intercept
        variances = (features - self._centre).square().mean(dim=0)
        spreads = damped_spreads(variances)
        self._spreads = spreads * (variances / spreads.square()).sum().sqrt().clamp(min=1)
        self._inputs = inputs = (features - self._centre) / self._spreads
        if len(inputs) <= inputs.shape[1]:
            values, vectors = torch.linalg.eigh(inputs @ inputs.T)
        else:
            values, directions = torch.linalg.eigh(inputs.T @ inputs)
            vectors = inputs @ (directions / values.clamp(min=1e-12).sqrt())
        # Far below the weakest penalty, a direction holds only rounding errors.
        kept = values > PENALTIES[-1] / 1000
        self._values, self._vectors = values[kept], vectors[:, kept]
        self.groups = np.arange(len(inputs)) if groups is None else groups
        self._members = [torch.as_tensor(each, device=inputs.device) for each in _members_by_size(self.groups)]
        self._corrections: dict[float, list[Tensor]] = {}

    def left_out(self, targets: Tensor, penalty: float) -> Tensor:
        """(samples, targets): each sample's prediction by a fit on all that are not of its group."""
        targets = targets.to(self._inputs)
        centred = targets - targets.mean(dim=0) * self.has_intercept
        shares = self._values / (self._values + penalty)
        residuals = centred - self._vectors @ (shares[:, None] * (self._vectors.T @ centred))
        if penalty not in self._corrections:
            self._corrections[penalty] = [self._correction(members, shares) for members in self._members]
        for members, correction in zip(self._members, self._corrections[penalty], strict=True):
            residuals[members] = correction @ residuals[members]
        return targets - residuals

    def best_penalty(self, targets: Tensor) -> float:
        """The one with the least squared error on samples left out."""
        return min(PENALTIES, key=lambda each: float((self.left_out(targets, each) - targets).square().sum()))

    def solve(self, targets: Tensor, penalties: Tensor | float) -> tuple[Tensor, Tensor]:
        """The weight and bias for the features as they were given. Each target may have its own penalty."""
        targets = targets.to(self._inputs)
        means = targets.mean(dim=0) * self.has_intercept
        penalties = torch.as_tensor(penalties).to(targets)
        duals = self._vectors @ (self._vectors.T @ (targets - means) / (self._values[:, None] + penalties))
        weight = duals.T @ self._inputs / self._spreads
        return weight, means - weight @ self._centre

    def _correction(self, members: Tensor, shares: Tensor) -> Tensor:
        """For groups of one size, what turns their residuals in the whole fit into those of a fit without them."""
        vectors = self._vectors[members]
        leverages = (vectors * shares) @ vectors.mT + self.has_intercept / len(self._vectors)
        identity = torch.eye(members.shape[1], dtype=vectors.dtype, device=vectors.device)
        return torch.linalg.inv(identity * (1 + 100 * torch.finfo(vectors.dtype).eps) - leverages)


def damped_spreads(variances: Tensor) -> Tensor:
    """What brings features to one scale, without blowing those that hardly ever change up into noise."""
    return (variances + variances.mean() / 10).sqrt().clamp(min=1e-12)


def _members_by_size(groups: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """For each size that groups have, the indices of their samples, with a row a group."""
    order = np.argsort(groups, kind="stable")
    _, firsts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    return [order[firsts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]
