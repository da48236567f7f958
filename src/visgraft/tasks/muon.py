"""Muon (Jordan et al., 2024) for narrow matrices, and AdamW for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Those of the quintic Newton-Schulz iteration, which moves every singular value to about 1.
_COEFFICIENTS, _ROUNDS = (3.4445, -4.775, 2.0315), 5
# The root mean square of an AdamW step (Liu et al., 2025), so that one learning rate serves both.
_STEP_SIZE = 0.2


class Muon(torch.optim.AdamW):
    """Orthogonalising costs the square of a matrix's shorter side, so those past `widest` are left to AdamW.

    torch's Muon takes no convolutions, and timm's always works in bf16, which most CPUs emulate slowly.
    """

    def __init__(self, groups: Sequence[dict[str, Any]], lr: float, momentum: float, widest: int) -> None:
        super().__init__(groups, lr, (momentum, 0.999), fused=True)
        self._widest = widest
        # Only AdamW's fused part could skip a step that overflowed by itself.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            rate, momentum = group["lr"], group["betas"][0]
            for weight in group["params"]:
                if weight.grad is None or weight.ndim not in (2, 4) or min(weight.flatten(1).shape) > self._widest:
                    continue
                if not (state := self.state[weight]):
                    state |= {"step": weight.new_zeros(()), "exp_avg": torch.zeros_like(weight)}
                ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum)
                update = orthogonalised(ahead.flatten(1))
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(update.reshape(weight.shape), alpha=-rate * _STEP_SIZE * max(update.shape) ** 0.5)
                weight.grad = None
        super().step()


def orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    first, second, third = _COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(_ROUNDS):
        square = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(square, square, square, beta=second, alpha=third), matrix, beta=first)
    return matrix
