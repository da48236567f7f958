"""Ridge regression, with what it would say of each training sample had it not seen it."""

import torch
from torch import Tensor

# Times the squared weights, for features of unit length on average. From the strongest, which wins a tie.
PENALTIES = tuple(10 ** (exponent / 4) for exponent in range(12, -13, -1))
# Up to this many multiplications, float64 costs nothing that anyone would notice.
_SMALL_PROBLEM = 1e10


class Ridge:
    """One eigendecomposition of (samples, features) serves every target and penalty. The intercept is not penalised."""

    def __init__(self, features: Tensor) -> None:
        is_small = features.numel() * min(features.shape) <= _SMALL_PROBLEM
        features = features.double() if is_small else features.float()
        self._centre = features.mean(dim=0)
        variances = features.var(dim=0, correction=0)
        # Features are brought to one scale, but those that hardly ever change are not blown up into noise.
        spreads = (variances + variances.mean() / 10).sqrt().clamp(min=1e-12)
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
        self._squared_vectors = self._vectors.square()

    def left_out(self, targets: Tensor, penalty: float) -> Tensor:
        """(samples, targets): each sample's prediction by a fit on all the others."""
        targets = targets.to(self._inputs)
        centred, shares = targets - targets.mean(dim=0), self._values / (self._values + penalty)
        residuals = centred - self._vectors @ (shares[:, None] * (self._vectors.T @ centred))
        leverages = self._squared_vectors @ shares + 1 / len(targets)
        return targets - residuals / (1 - leverages).clamp(min=1e-6)[:, None]

    def solve(self, targets: Tensor, penalties: Tensor | float) -> tuple[Tensor, Tensor]:
        """The weight and bias for the features as they were given. Each target may have its own penalty."""
        targets = targets.to(self._inputs)
        means = targets.mean(dim=0)
        duals = self._vectors @ (self._vectors.T @ (targets - means) / (self._values[:, None] + penalties))
        weight = duals.T @ self._inputs / self._spreads
        return weight, means - weight @ self._centre
